/* NVIDIA's driver library, as far as vLLM's extensions link to it. It opens no card, so no kernel runs. */
#include <stdio.h>
#include <stdlib.h>

enum { SUCCESS = 0, NO_DEVICE = 100 };

/* A test learns from this file that something has asked for the driver, which on a real machine would start it. */
static void note_call(void) {
    const char *path = getenv("DRIVER_CALLED");
    if (path) fclose(fopen(path, "w"));
}

int cuDriverGetVersion(int *version) {
    note_call();
    *version = 13000;
    return SUCCESS;
}

#define REFUSE(name) int name(void) { note_call(); return NO_DEVICE; }
REFUSE(cuGetProcAddress_v2)
REFUSE(cuPointerGetAttribute)
REFUSE(cuTensorMapEncodeTiled)
