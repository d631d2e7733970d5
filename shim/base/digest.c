#include "shim/base/digest.h"
#include "shim/base/clock.h"

#include <sys/random.h>
#include <unistd.h>

/* Independent chains keep the multiplier busy. */
enum { CHAINS = 8 };

uint64_t hvd_digest(uint64_t digest, const void *data, size_t bytes)
{
    uint64_t chains[CHAINS] = {0}, word = 0;
    size_t at = 0;
    for (; at + sizeof chains <= bytes; at += sizeof chains) {
#pragma GCC unroll 8
        for (size_t i = 0; i < CHAINS; i++) {
            memcpy(&word, (const char *)data + at + i * sizeof word, sizeof word);
            chains[i] = hvd_mix(chains[i], word);
        }
    }
    for (size_t i = 0; at && i < CHAINS; i++)
        digest = hvd_mix(digest, chains[i]);
    for (; at < bytes; at += sizeof word) {
        word = 0;
        memcpy(&word, (const char *)data + at, bytes - at < sizeof word ? bytes - at : sizeof word);
        digest = hvd_mix(digest, word);
    }
    return hvd_mix(digest, bytes);
}

uint64_t hvd_draw(void)
{
    uint64_t drawn = hvd_mix((uint64_t)hvd_now(), (uint64_t)getpid());
    (void)!getrandom(&drawn, sizeof drawn, GRND_NONBLOCK);
    return drawn;
}
