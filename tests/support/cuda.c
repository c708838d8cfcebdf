/* A stand-in for libcuda.so.1. FAKE_CARDS holds UUIDs, as hex digits and commas, in CUDA's order. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *visible[8];
static int count;

static int starts(const char *card, const char *id) {
    for (; *id; id++)
        if (*id != '-' && *id != *card++) return 0;
    return 1;
}

int cuInit(unsigned flags) {
    char *cards[8], *ids = strdup(getenv("CUDA_VISIBLE_DEVICES") ?: "0,1,2,3"), *all = strdup(getenv("FAKE_CARDS"));
    int total = count = 0;
    for (char *card = strtok(all, ","); card; card = strtok(NULL, ",")) cards[total++] = card;
    for (char *id = strtok(ids, ","); id; id = strtok(NULL, ","))
        for (int i = 0; i < total; i++)
            if (strncmp(id, "GPU-", 4) && strncmp(id, "MIG-", 4) ? atoi(id) == i : starts(cards[i], id + 4))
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
