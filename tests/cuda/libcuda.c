/* A stand-in for CUDA's driver library. It shows one GPU for each character of FAKE_GPUS, whose
   UUID repeats that byte. An upper-case letter is a MIG slice of the GPU with the lower-case one. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static const char *shown(void) {
    const char *order = getenv("CUDA_DEVICE_ORDER");
    return getenv(order && !strcmp(order, "PCI_BUS_ID") ? "FAKE_GPUS_BY_BUS" : "FAKE_GPUS");
}

int cuInit(unsigned flags) { return *shown() ? 0 : 100; }
int cuDeviceGetCount(int *count) { *count = strlen(shown()); return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetUuid(char *id, int device) { memset(id, tolower(shown()[device]), 16); return 0; }
int cuDeviceGetUuid_v2(char *id, int device) { memset(id, shown()[device], 16); return 0; }
