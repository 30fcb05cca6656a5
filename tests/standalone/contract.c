/* What the header promises, checked on the model "ledger" and on a second library beside it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "int4.h"
#include "ledger.h"

#define EXPECT(condition) \
    if (!(condition)) { \
        fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, why()); \
        exit(1); \
    }
#define SAYS(text) EXPECT(strstr(why(), text))

static ledger_instance *model;
static float one[2] = {1, 1}, sum[2];

static const char *why(void) {
    static char text[200];
    return ledger_last_error(model, text, sizeof text);
}

static float add_one(ledger_instance *to) {
    EXPECT(ledger_add(to, one, sizeof one, sum, sizeof sum) == LEDGER_OK);
    return sum[0];
}

static void state_and_instances(void) {
    static ledger_instance second;
    static int4_instance other;
    static float x[INT4_FORWARD_IN_INPUT_COUNT], y[INT4_FORWARD_OUT_0_COUNT];
    EXPECT(ledger_add(&second, one, sizeof one, sum, sizeof sum) == LEDGER_NOT_READY);
    EXPECT(ledger_init(&second, sizeof second) == LEDGER_OK);
    EXPECT(int4_init(&other, sizeof other) == INT4_OK);
    EXPECT(add_one(model) == 6);
    EXPECT(int4_forward(&other, x, sizeof x, y, sizeof y) == INT4_OK && y[0] != 0);
    EXPECT(add_one(model) == 7 && add_one(&second) == 6);
    EXPECT(ledger_reset(model) == LEDGER_OK && add_one(model) == 6 && add_one(&second) == 7);
    second = *model;
    EXPECT(ledger_reset(&second) == LEDGER_NOT_READY);
}

static void bad_arguments(void) {
    float four[4] = {0};
    char little[6];
    EXPECT(ledger_init(NULL, sizeof *model) == LEDGER_NULL_POINTER);
    EXPECT(ledger_init(model, sizeof *model - 1) == LEDGER_WRONG_SIZE);
    EXPECT(ledger_reset(model) == LEDGER_OK);
    EXPECT(ledger_add(NULL, one, 8, sum, 8) == LEDGER_NULL_POINTER);
    EXPECT(ledger_add(model, NULL, 8, sum, 8) == LEDGER_NULL_POINTER);
    SAYS("input 'inputs_0' is null");
    EXPECT(ledger_add(model, one, 8, NULL, 8) == LEDGER_NULL_POINTER);
    EXPECT(ledger_add(model, NULL, 0, sum, 8) == LEDGER_WRONG_SIZE);
    EXPECT(ledger_add(model, one, (size_t)-1, sum, 8) == LEDGER_WRONG_SIZE);
    EXPECT(ledger_add(model, one, 120, sum, 8) == LEDGER_WRONG_SIZE);
    SAYS("needs 8 bytes, but has 120");
    EXPECT(ledger_add(model, one, 8, sum, 7) == LEDGER_WRONG_SIZE);
    EXPECT(!strcmp(ledger_last_error(model, little, sizeof little), "outpu"));
    EXPECT(ledger_add(model, one, 8, (float *)((char *)four + 1), 8) == LEDGER_MISALIGNED);
    EXPECT(ledger_add(model, four, 8, four + 1, 8) == LEDGER_OVERLAP);
    EXPECT(ledger_add(model, four, 8, four + 2, 8) == LEDGER_OK && four[2] == 5);
    SAYS("success");
    EXPECT(strstr(ledger_status_text(LEDGER_NULL_POINTER), "null"));
    EXPECT(strstr(ledger_status_text((ledger_status)-1), "unknown"));
    EXPECT(strstr(ledger_last_error(NULL, little, sizeof little), "a poi"));
    EXPECT(strstr(ledger_last_error(model, NULL, 9), "null"));
}

static void shapes_and_indices(void) {
    int64_t ids[7] = {3, 1}, count[1] = {2}, shape[2];
    float rows[LEDGER_LOOK_OUT_0_COUNT];
#define LOOK(bytes, given) ledger_look(model, ids, bytes, given, rows, sizeof rows, shape)
    EXPECT(ledger_reset(model) == LEDGER_OK && add_one(model) == 6);
    EXPECT(LOOK(16, count) == LEDGER_OK && shape[0] == 2 && shape[1] == 2);
    EXPECT(rows[0] == 6 + 6 && rows[3] == 3 + 7);
    EXPECT(LOOK(24, count) == LEDGER_WRONG_SIZE && LOOK(16, NULL) == LEDGER_NULL_POINTER);
    count[0] = 7;
    EXPECT(LOOK(56, count) == LEDGER_WRONG_SIZE);
    SAYS("has size 7 on axis 0, but must have from 1 to 6");
    count[0] = 2, ids[1] = INT64_MIN;
    EXPECT(LOOK(16, count) == LEDGER_FAILED);
    SAYS("owner.table");
    SAYS("-9223372036854775808");
    ids[1] = ((int64_t)1 << 32) + 1;
    EXPECT(LOOK(16, count) == LEDGER_FAILED);
    ids[1] = 0;
    EXPECT(LOOK(16, count) == LEDGER_OK);
}

static void changed_inputs_and_seeds(void) {
    float x[3] = {1, 2, 3}, total, drawn[3][2];
    EXPECT(ledger_twice(model, x, sizeof x, &total, sizeof total) == LEDGER_OK);
    EXPECT(total == 12 && x[0] == 2 && x[2] == 6);
    for (int i = 0; i < 3; i++) {
        EXPECT(i == 1 || ledger_seed(model, 42) == LEDGER_OK);
        EXPECT(ledger_noise(model, one, sizeof one, drawn[i], sizeof drawn[i]) == LEDGER_OK);
    }
    EXPECT(drawn[0][0] == drawn[2][0] && drawn[0][0] != drawn[1][0]);
}

static void threads(void) {
    static float x[LEDGER_WIDE_IN_INPUTS_0_COUNT], alone[LEDGER_WIDE_OUT_0_COUNT];
    static float shared[LEDGER_WIDE_OUT_0_COUNT];
    size_t bytes = LEDGER_THREAD_BYTES(3);
    void *memory = malloc(bytes);
    for (int i = 0; i < LEDGER_WIDE_IN_INPUTS_0_COUNT; i++) x[i] = (float)(i % 17);
    EXPECT(ledger_wide(model, x, sizeof x, alone, sizeof alone) == LEDGER_OK);
    EXPECT(ledger_stop_threads(model) == LEDGER_OK);
    EXPECT(ledger_start_threads(model, 0, memory, bytes) == LEDGER_WRONG_SIZE);
    EXPECT(ledger_start_threads(model, 4, memory, bytes) == LEDGER_WRONG_SIZE);
    EXPECT(ledger_start_threads(model, 3, NULL, bytes) == LEDGER_NULL_POINTER);
    for (size_t count = 3; count > 0; count--) {
        EXPECT(ledger_start_threads(model, count, memory, bytes) == LEDGER_OK);
        memset(shared, 0, sizeof shared);
        EXPECT(ledger_wide(model, x, sizeof x, shared, sizeof shared) == LEDGER_OK);
        EXPECT(!memcmp(alone, shared, sizeof alone));
    }
    EXPECT(ledger_start_threads(model, 3, memory, bytes) == LEDGER_OK);
    EXPECT(ledger_stop_threads(model) == LEDGER_OK);
    free(memory);
    EXPECT(ledger_wide(model, x, sizeof x, shared, sizeof shared) == LEDGER_OK);
}

int main(void) {
    model = malloc(sizeof *model);
    EXPECT(ledger_init(model, sizeof *model) == LEDGER_OK);
    state_and_instances();
    bad_arguments();
    shapes_and_indices();
    changed_inputs_and_seeds();
    threads();
    free(model);
    return 0;
}
