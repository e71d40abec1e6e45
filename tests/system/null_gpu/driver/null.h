/* What the parts of the null driver share. CONTRIBUTING.md says what the driver is for. */
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_GPUS = 64, HOST = -1, PINNED = -2 }; /* the last two stand where a GPU's number would */

/* device.c */
const char *get_setting(const char *name); /* one of the variables that device.py sets */
int get_current_gpu(void);
/* gives this process a context on the current GPU, if it has none */
void create_context(void);
void *create_handle(void);       /* stands for a stream, an event or anything else that is opaque */
void null_gpu_record(const char *format, ...); /* appends a line of JSON to the process's log */

/* memory.c */
size_t get_capacity(void);
int get_location(const void *address); /* a GPU's number, PINNED or HOST */
void copy_memory(void *to, const void *from, size_t bytes);
void clear_copies(void);
