/* An NVML that lists all of a GPU's processes as one, as under an MPS server. REAL is the path of
 * the library that it wraps. */
#include <dlfcn.h>
#include <stdint.h>

enum { SERVER_PID = 4000000 };

typedef struct {
    unsigned pid;
    uint64_t used;
    unsigned gpu_instance, compute_instance;
} Process;

static int forward(const char *name, void *first, void *second, void *third) {
    int (*real)(void *, void *, void *) = dlsym(dlopen(REAL, RTLD_NOW), name);
    return real(first, second, third);
}

#define FORWARD(name) \
    int name(void *a, void *b, void *c) { return forward(#name, a, b, c); }

FORWARD(nvmlInit_v2)
FORWARD(nvmlDeviceGetCount_v2)
FORWARD(nvmlDeviceGetHandleByIndex_v2)
FORWARD(nvmlDeviceGetHandleByUUID)
FORWARD(nvmlDeviceGetUUID)

int nvmlDeviceGetComputeRunningProcesses_v3(void *device, unsigned *count, Process *list) {
    int code = forward(__func__, device, count, list);
    if (code || !*count) return code;
    while (*count > 1) list->used += list[--*count].used;
    list->pid = SERVER_PID;
    return 0;
}
