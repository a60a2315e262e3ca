/* A stand-in for libnvidia-ml.so.1. Every answer is a file, read anew at each call:
 *
 *   $BATCHYARD_SYSROOT/nvml/0/cards    the handles of the GPUs, in order
 *   $BATCHYARD_SYSROOT/nvml/0/hang     while it is there, counting blocks, after leaving "hung" beside it
 *   $BATCHYARD_SYSROOT/nvml/0/init     the code with which nvmlInit fails
 *   $BATCHYARD_SYSROOT/nvml/H/FACT     a fact of the handle H; one that has no file is not supported
 *   $BATCHYARD_SYSROOT/nvml/H/error    the code with which every query of H fails
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, DRIVER_NOT_LOADED = 9 };
enum { SWITCH_BUS = 0xff, TO_GPU = 0, TO_SWITCH = 2, UNCORRECTED = 1, VOLATILE = 0 };

typedef uintptr_t handle;
typedef unsigned long long wide;
typedef struct { char legacy_id[16]; unsigned domain, bus, device, device_id, subsystem_id; char id[32]; } pci_info;
typedef struct { wide total, free, used; } memory_info;
typedef struct { unsigned pid; wide memory; unsigned gpu_instance, compute_instance; } process_info;
typedef struct { unsigned pid; wide time; unsigned busy, memory, encoder, decoder; } process_sample;

static FILE *open_fact(handle h, const char *fact, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/nvml/%u/%s", getenv("BATCHYARD_SYSROOT"), (unsigned)h, fact);
    return fopen(path, mode);
}

static int text(handle h, const char *fact, char *out, unsigned size) {
    FILE *error = open_fact(h, "error", "r"), *file = error ? error : open_fact(h, fact, "r");
    if (!file) return NOT_SUPPORTED;
    out[fread(out, 1, size - 1, file)] = 0;
    fclose(file);
    return error ? atoi(out) : SUCCESS;
}

static int item(handle h, const char *fact, unsigned place, wide *out) {
    char all[1024], *at = all, *end;
    int status = text(h, fact, all, sizeof all);
    for (unsigned n = 0; !status && n <= place; n++, at = end) {
        *out = strtoull(at, &end, 10);
        if (end == at) status = NOT_FOUND;
    }
    return status;
}

static int number(handle h, const char *fact, unsigned place, unsigned *out) {
    wide value = 0;
    int status = item(h, fact, place, &value);
    *out = value;
    return status;
}

static int member(handle h, const char *fact, unsigned place, handle *out) {
    unsigned value;
    int status = number(h, fact, place, &value);
    *out = value;
    return status;
}

int nvmlInitWithFlags(unsigned flags) {
    char cards[1024];
    unsigned status;
    if (!number(0, "init", 0, &status)) return status;
    return text(0, "cards", cards, sizeof cards) ? DRIVER_NOT_LOADED : SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    char word[8];
    unsigned ignored;
    if (!text(0, "hang", word, sizeof word)) fclose(open_fact(0, "hung", "w"));
    while (!text(0, "hang", word, sizeof word)) usleep(20000);
    for (*count = 0; !number(0, "cards", *count, &ignored);) ++*count;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle *h) { return member(0, "cards", index, h); }
int nvmlDeviceGetName(handle h, char *out, unsigned size) { return text(h, "name", out, size); }
int nvmlDeviceGetUUID(handle h, char *out, unsigned size) { return text(h, "uuid", out, size); }
int nvmlDeviceGetMinorNumber(handle h, unsigned *out) { return number(h, "minor", 0, out); }
int nvmlDeviceGetUtilizationRates(handle h, unsigned *out) { return number(h, "busy", 0, out); }
int nvmlDeviceGetPciInfo_v3(handle h, pci_info *out) { return number(h, "bus", 0, &out->bus); }
int nvmlDeviceGetCpuAffinity(handle h, unsigned words, wide *out) { return item(h, "cpus", 0, out); }

int nvmlDeviceGetMemoryInfo(handle h, memory_info *out) {
    item(h, "used", 0, &out->used);
    return item(h, "memory", 0, &out->total);
}

/* "processes" and "graphics" have three numbers for each: its pid, how busy it is, and its memory. */
static int processes(handle h, const char *fact, unsigned *count) {
    unsigned room = *count, ignored;
    int status;
    for (*count = 0; !(status = number(h, fact, 3 * *count, &ignored));) ++*count;
    return status != NOT_FOUND ? status : *count > room ? TOO_SMALL : SUCCESS;
}

static int running(handle h, const char *fact, unsigned *count, process_info *out) {
    int status = processes(h, fact, count);
    for (unsigned n = 0; !status && n < *count; n++) {
        number(h, fact, 3 * n, &out[n].pid);
        item(h, fact, 3 * n + 2, &out[n].memory);
    }
    return status;
}

int nvmlDeviceGetComputeRunningProcesses_v3(handle h, unsigned *count, process_info *out) {
    return running(h, "processes", count, out);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(handle h, unsigned *count, process_info *out) {
    return running(h, "graphics", count, out);
}

/* "remap" says whether a row waits to be remapped, and whether remapping has failed. */
int nvmlDeviceGetRemappedRows(handle h, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    number(h, "remap", 0, pending);
    return number(h, "remap", 1, failed);
}

int nvmlDeviceGetProcessUtilization(handle h, process_sample *out, unsigned *count, wide since) {
    int status = processes(h, "processes", count);
    for (unsigned n = 0; !status && n < *count; n++) {
        number(h, "processes", 3 * n, &out[n].pid);
        number(h, "processes", 3 * n + 1, &out[n].busy);
    }
    return status || *count ? status : NOT_FOUND;
}

int nvmlDeviceGetTotalEccErrors(handle h, unsigned kind, unsigned since, wide *out) {
    return item(h, kind == UNCORRECTED && since == VOLATILE ? "errors" : "none", 0, out);
}

int nvmlDeviceGetNvLinkState(handle h, unsigned link, unsigned *active) {
    int status = number(h, "links", link, active);
    *active = !status;
    return status;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(handle h, unsigned link, pci_info *out) {
    return number(h, "links", link, &out->bus);
}

int nvmlDeviceGetNvLinkRemoteDeviceType(handle h, unsigned link, unsigned *type) {
    int status = number(h, "links", link, type);
    *type = *type == SWITCH_BUS ? TO_SWITCH : TO_GPU;
    return status;
}

int nvmlDeviceGetMigMode(handle h, unsigned *now, unsigned *pending) {
    int status = number(h, "slices", 0, now);
    *now = *pending = 1;
    return status == NOT_FOUND ? SUCCESS : status;
}

int nvmlDeviceGetMaxMigDeviceCount(handle h, unsigned *count) { return *count = 7, SUCCESS; }
int nvmlDeviceGetMigDeviceHandleByIndex(handle h, unsigned at, handle *out) { return member(h, "slices", at, out); }
int nvmlDeviceGetGpuInstanceId(handle h, unsigned *out) { return number(h, "instance", 0, out); }
int nvmlDeviceGetComputeInstanceId(handle h, unsigned *out) { return number(h, "instance", 1, out); }
