/* gpushare.h: lets a program ask whether it runs under gpushare, and what its share is.
 *
 * There is nothing to link (but -ldl before glibc 2.34): the functions look for the preloaded
 * library at run time, and say so if it is absent. Valid as C99 and as C++11. Thread-safe.
 *
 * SPDX-License-Identifier: Apache-2.0
 */
#ifndef GPUSHARE_H
#define GPUSHARE_H

#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* The version of this header. Later versions only add functions, and fields at the end. */
#define GPUSHARE_API_VERSION 1

#define GPUSHARE_OK 0
#define GPUSHARE_ABSENT 1       /* the library is not loaded, or quotas are switched off */
#define GPUSHARE_NOT_STARTED 2  /* cuInit has not succeeded in this process */
#define GPUSHARE_BAD_ARGUMENT 3 /* no such device, or a null pointer */

#define GPUSHARE_UNLIMITED UINT64_MAX

/* Bytes on one device. */
typedef struct gpushare_memory {
    uint64_t quota;        /* the app's quota, or GPUSHARE_UNLIMITED */
    uint64_t used;         /* what all its processes hold; above the quota while it is over */
    uint64_t process_used; /* this process's part of that */
} gpushare_memory;

/* Internal: stores the address of one of the library's functions, or null, at `function`. */
static inline void gpushare_find_(const char *name, void *function) {
    void *program = dlopen(NULL, RTLD_LAZY);
    void *found = program ? dlsym(program, name) : NULL;
    if (!found) dlerror();
    if (program) dlclose(program);
    memcpy(function, &found, sizeof found);
}

/* The interface version of the loaded library, or 0 if the program does not run under gpushare. */
static inline int gpushare_version(void) {
    int (*version)(void);
    gpushare_find_("gpushare_abi_version", &version);
    return version ? version() : 0;
}

/* Reads the quota and the use of CUDA device `device`. Needs cuInit, but no context. Returns one
 * of the codes above, and writes `*memory` only for GPUSHARE_OK. */
static inline int gpushare_get_memory(int device, gpushare_memory *memory) {
    int (*get)(int, gpushare_memory *, size_t);
    gpushare_find_("gpushare_abi_get_memory", &get);
    return get ? get(device, memory, sizeof *memory) : GPUSHARE_ABSENT;
}

#endif
