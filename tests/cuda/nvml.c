/* NVIDIA's management library, for a machine with eight of one card. The card is given with -D when this is built. */
#include <stdint.h>
#include <stdio.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, CARDS = 8 };
typedef uintptr_t Device; /* its index plus one, since a handle is never null */
typedef struct { unsigned long long total, free, used; } Memory;

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlInit(void) { return SUCCESS; }
int nvmlInit_v2(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int code) { return "the stand-in refused"; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = CARDS;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *device) {
    if (index >= CARDS) return INVALID_ARGUMENT;
    *device = index + 1;
    return SUCCESS;
}

int nvmlDeviceGetName(Device device, char *name, unsigned size) {
    snprintf(name, size, "%s", CARD_NAME);
    return SUCCESS;
}

int nvmlDeviceGetUUID(Device device, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-00000000-0000-0000-0000-%012u", (unsigned)device);
    return SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(Device device, int *major, int *minor) {
    *major = CARD_CAPABILITY / 10;
    *minor = CARD_CAPABILITY % 10;
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Device device, Memory *memory) {
    *memory = (Memory){.total = CARD_MIB * 1048576ULL, .free = CARD_MIB * 1048576ULL};
    return SUCCESS;
}
