#include "shim/base/digest.h"
#include "shim/base/clock.h"

#include <sys/random.h>
#include <unistd.h>

/* Independent chains keep the multiplier busy. */
enum { CHAINS = 8 };
enum { PIECE_BYTES = 64 };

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

uint64_t hvd_digest_sample(uint64_t digest, const void *data, size_t bytes, size_t most)
{
    /* Adding 3 keeps the stride from being a power of two, as a row's length often is. */
    size_t pieces = most / PIECE_BYTES + 3;
    if (!most || bytes <= pieces * PIECE_BYTES)
        return hvd_digest(digest, data, bytes);
    for (size_t i = 0; i < pieces; i++)
        digest =
            hvd_digest(digest, (const char *)data + (bytes - PIECE_BYTES) / (pieces - 1) * i, PIECE_BYTES);
    return digest;
}

uint64_t hvd_draw(void)
{
    uint64_t drawn = hvd_mix((uint64_t)hvd_now(), (uint64_t)getpid());
    (void)!getrandom(&drawn, sizeof drawn, GRND_NONBLOCK);
    return drawn;
}
