/* A stand-in for libcuda.so.1. FAKE_CARDS holds UUIDs, as hex digits and commas, in CUDA's order. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *visible[8];
static int count;

int cuInit(unsigned flags) {
    char *cards[8], *ids = strdup(getenv("CUDA_VISIBLE_DEVICES")), *all = strdup(getenv("FAKE_CARDS"));
    int total = 0;
    for (char *card = strtok(all, ","); card; card = strtok(NULL, ",")) cards[total++] = card;
    for (char *id = strtok(ids, ","); id; id = strtok(NULL, ","))
        for (int i = 0; i < total; i++)
            if (strncmp(id, "GPU-", 4) ? atoi(id) == i : !strncmp(id + 4, cards[i], strlen(id + 4)))
                visible[count++] = cards[i];
    return count ? 0 : 100;
}

int cuGetErrorName(int code, const char **name) {
    *name = "CUDA_ERROR_NO_DEVICE";
    return 0;
}

int cuDeviceGetCount(int *result) {
    *result = count;
    return 0;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return 0;
}

int cuDeviceGetUuid_v2(unsigned char *uuid, int device) {
    for (int i = 0; i < 16; i++) sscanf(visible[device] + 2 * i, "%2hhx", uuid + i);
    return 0;
}
