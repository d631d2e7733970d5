/* Hashes for comparing data between ranks. They catch accidents, and are not cryptographic. */
#pragma once

#include <stdint.h>
#include <string.h>

static inline uint64_t hvd_mix(uint64_t digest, uint64_t value)
{
    digest = (digest + value + 1) * 0x9e3779b97f4a7c15U;
    digest = (digest ^ digest >> 31) * 0xbf58476d1ce4e5b9U;
    return digest ^ digest >> 29;
}

uint64_t hvd_digest(uint64_t digest, const void *data, size_t bytes);

/* Hashes about `most` bytes, or all if `most` is 0. The sample is spread over the data, because every
 * sequence may begin alike, and every image may have the same border. */
uint64_t hvd_digest_sample(uint64_t digest, const void *data, size_t bytes, size_t most);

/* A random number, different in each call and each process. */
uint64_t hvd_draw(void);

static inline uint64_t hvd_digest_text(uint64_t digest, const char *text)
{
    return hvd_digest(digest, text, text ? strlen(text) : 0);
}
