/* A stand-in for a network drive, for LD_PRELOAD: Python's opens and stats of a path that begins
   with $SLOW_FOLDER take 5 ms longer. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void delay(const char *path) {
    const char *folder = getenv("SLOW_FOLDER");
    if (folder && !strncmp(path, folder, strlen(folder))) usleep(5000);
}

int open64(const char *path, int flags, unsigned mode) {
    static int (*next)(const char *, int, ...);
    if (!next) next = dlsym(RTLD_NEXT, "open64");
    delay(path);
    return next(path, flags, mode);
}

int stat64(const char *path, void *status) {
    static int (*next)(const char *, void *);
    if (!next) next = dlsym(RTLD_NEXT, "stat64");
    delay(path);
    return next(path, status);
}
