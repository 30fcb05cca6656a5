/* latency SECONDS INPUT...: prints the time of each call of the library "net". */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "net.h"

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void *contents(const char *path) {
    FILE *file = fopen(path, "rb");
    fseek(file, 0, SEEK_END);
    size_t bytes = ftell(file);
    void *data = malloc(bytes);
    rewind(file);
    return fread(data, 1, bytes, file) == bytes ? data : NULL;
}

int main(int argc, char **argv) {
    static net_instance model;
    void *data[argc - 1];
    for (int n = 2; n < argc; n++) data[n - 2] = contents(argv[n]);
    data[argc - 2] = malloc(RESULT_BYTES);
    if (net_init(&model, sizeof model) || net_forward(&model, ARGUMENTS)) return 1;

    double end = now() + atof(argv[1]);
    for (int calls = 0; calls < 5 || now() < end; calls++) {
        double start = now();
        net_forward(&model, ARGUMENTS);
        printf("%g\n", now() - start);
    }
    return fwrite(data[argc - 2], 1, RESULT_BYTES, fopen("result.bin", "wb")) != RESULT_BYTES;
}
