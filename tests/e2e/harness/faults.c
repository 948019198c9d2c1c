/* Preloaded into the gateway, to give it a faulty disk and clock without touching the machine's.
 * Files in the folder $FAULTS switch the faults on:
 *
 *   frozen    writes and syncs of files under $FAULTS/disk wait until it is removed
 *   failing   syncs of those files fail with EIO
 *   back      the wall clock is 1,000 seconds behind
 *
 * Each sync of audit.jsonl that succeeds appends the file's size to $FAULTS/synced.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static char *named(char *path, const char *name) {
    snprintf(path, PATH_MAX, "%s/%s", getenv("FAULTS"), name);
    return path;
}

static int is_on(const char *fault) {
    char path[PATH_MAX];
    return access(named(path, fault), F_OK) == 0;
}

static int is_under(int fd, const char *name) {
    char link[32], target[PATH_MAX] = "", path[PATH_MAX];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    named(path, name);
    return readlink(link, target, PATH_MAX - 1) > 0 && strncmp(target, path, strlen(path)) == 0;
}

static void wait_for_thaw(int fd) {
    while (is_on("frozen") && is_under(fd, "disk/")) usleep(20000);
}

ssize_t write(int fd, const void *bytes, size_t size) {
    wait_for_thaw(fd);
    return syscall(SYS_write, fd, bytes, size);
}

ssize_t pwrite64(int fd, const void *bytes, size_t size, off64_t offset) {
    wait_for_thaw(fd);
    return syscall(SYS_pwrite64, fd, bytes, size, offset);
}

int fdatasync(int fd) {
    char path[PATH_MAX];
    struct stat before;
    fstat(fd, &before);
    wait_for_thaw(fd);
    if (is_on("failing") && is_under(fd, "disk/")) return errno = EIO, -1;
    if (syscall(SYS_fdatasync, fd) != 0) return -1;
    if (is_under(fd, "disk/state/audit.jsonl")) {
        int synced = open(named(path, "synced"), O_WRONLY | O_CREAT | O_APPEND, 0644);
        dprintf(synced, "%ld\n", (long)before.st_size);
        close(synced);
    }
    return 0;
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    int result = syscall(SYS_clock_gettime, clock, time);
    if (clock == CLOCK_REALTIME && is_on("back")) time->tv_sec -= 1000;
    return result;
}
