/* NVIDIA's driver library, as far as vLLM's extensions link to it. It opens no card, so no kernel runs. */
enum { SUCCESS = 0, NO_DEVICE = 100 };

int cuDriverGetVersion(int *version) {
    *version = 13000;
    return SUCCESS;
}

#define REFUSE(name) int name(void) { return NO_DEVICE; }
REFUSE(cuGetProcAddress_v2)
REFUSE(cuPointerGetAttribute)
REFUSE(cuTensorMapEncodeTiled)
