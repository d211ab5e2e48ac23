/* SHA-256, as FIPS 180-4 defines it. A board has no library that is sure to offer it. */
#ifndef SHA256_H
#define SHA256_H

#include <math.h>
#include <stdint.h>
#include <stdio.h>

typedef struct { uint32_t state[8], constants[64]; uint64_t length; uint8_t block[64]; } Sha256;

static inline uint32_t fraction_bits(double root) { return (uint32_t)((root - floor(root)) * 4294967296.0); }

static inline uint32_t turned(uint32_t word, int bits) { return word >> bits | word << (32 - bits); }

/* The constants are the fractions of the square and cube roots of the first primes. */
static inline Sha256 sha256_start(void) {
    Sha256 hash = {.length = 0};
    for (int number = 2, found = 0; found < 64; number++) {
        int divisor = 2;
        while (number % divisor) divisor++;
        if (divisor < number) continue;
        if (found < 8) hash.state[found] = fraction_bits(sqrt(number));
        hash.constants[found++] = fraction_bits(cbrt(number));
    }
    return hash;
}

static inline void sha256_compress(Sha256 *hash) {
    uint32_t w[64], v[8];
    for (int i = 0; i < 16; i++) {
        const uint8_t *bytes = hash->block + 4 * i;
        w[i] = (uint32_t)bytes[0] << 24 | (uint32_t)bytes[1] << 16 | (uint32_t)bytes[2] << 8 | bytes[3];
    }
    for (int i = 16; i < 64; i++)
        w[i] = w[i - 16] + (turned(w[i - 15], 7) ^ turned(w[i - 15], 18) ^ w[i - 15] >> 3) + w[i - 7] +
               (turned(w[i - 2], 17) ^ turned(w[i - 2], 19) ^ w[i - 2] >> 10);
    for (int i = 0; i < 8; i++) v[i] = hash->state[i];
    for (int i = 0; i < 64; i++) {
        uint32_t choice = (v[4] & v[5]) ^ (~v[4] & v[6]), majority = (v[0] & v[1]) ^ (v[0] & v[2]) ^ (v[1] & v[2]);
        uint32_t first = v[7] + (turned(v[4], 6) ^ turned(v[4], 11) ^ turned(v[4], 25)) + choice + hash->constants[i] + w[i];
        uint32_t second = (turned(v[0], 2) ^ turned(v[0], 13) ^ turned(v[0], 22)) + majority;
        for (int k = 7; k > 0; k--) v[k] = v[k - 1];
        v[4] += first;
        v[0] = first + second;
    }
    for (int i = 0; i < 8; i++) hash->state[i] += v[i];
}

static inline void sha256_add(Sha256 *hash, const void *data, size_t size) {
    for (size_t i = 0; i < size; i++) {
        hash->block[hash->length++ % 64] = ((const uint8_t *)data)[i];
        if (hash->length % 64 == 0) sha256_compress(hash);
    }
}

/* Writes 64 hexadecimal digits and a zero. */
static inline void sha256_finish(Sha256 *hash, char *digest) {
    uint64_t bits = 8 * hash->length;
    sha256_add(hash, "\x80", 1);
    while (hash->length % 64 != 56) sha256_add(hash, "", 1);
    for (int shift = 56; shift >= 0; shift -= 8) sha256_add(hash, &(uint8_t){(uint8_t)(bits >> shift)}, 1);
    for (int i = 0; i < 8; i++) sprintf(digest + 8 * i, "%08lx", (unsigned long)hash->state[i]);
}

#endif
