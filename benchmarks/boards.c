/* Calls a library named `model` once, and prints the instructions and the stack that it took.
 *
 * Under `-icount shift=0`, QEMU's clocks advance by one nanosecond for each instruction. A loop of
 * known length gives the instructions in a tick. The arguments are the input's and result's files.
 */
#include <stdio.h>

#include "model.h"

#define PAINT 0xC5C5C5C5u
#define PAINTED_WORDS 8192
#define TURNS 1000000

#ifdef __riscv
static void start_clock(void) {}
static uint32_t ticks(void) { return *(volatile uint32_t *)0x0200BFF8; }
#define SPIN "1: addi %0, %0, -1\n bnez %0, 1b"
#define READ_STACK_POINTER "mv %0, sp"
#else
#define SYSTICK ((volatile uint32_t *)0xE000E010)
static void start_clock(void) { SYSTICK[1] = 0xFFFFFF, SYSTICK[2] = 0, SYSTICK[0] = 5; }
static uint32_t ticks(void) { return -SYSTICK[2]; }
#define SPIN "1: subs %0, #1\n bne 1b"
#define READ_STACK_POINTER "mov %0, sp"
#endif

static model_instance model;
static uint64_t input[INPUT_BYTES / 8 + 1], result[RESULT_BYTES / 8 + 1];

int main(int argc, char **argv) {
    FILE *file = fopen(argv[argc - 2], "rb");
    if (!file || fread(input, 1, INPUT_BYTES, file) != INPUT_BYTES) return 1;
    if (model_init(&model, sizeof model)) return 2;

    start_clock();
    uint32_t turns = TURNS, start = ticks();
    __asm__ volatile(SPIN : "+r"(turns) : : "cc");
    uint32_t spun = (ticks() - start) & 0xFFFFFF;

    volatile uint32_t *top;
    __asm__ volatile(READ_STACK_POINTER : "=r"(top));
    for (int word = 1; word <= PAINTED_WORDS; word++) top[-word] = PAINT;
    start = ticks();
    if (model_forward(&model, (void *)input, INPUT_BYTES, (void *)result, RESULT_BYTES)) return 3;
    uint32_t taken = (ticks() - start) & 0xFFFFFF;
    int used = PAINTED_WORDS;
    while (top[-used] == PAINT) used--;

    file = fopen(argv[argc - 1], "wb");
    if (!file || fwrite(result, 1, RESULT_BYTES, file) != RESULT_BYTES || fclose(file)) return 4;
    printf("%lu %d\n", (unsigned long)(2ull * TURNS * taken / spun), 4 * used);
    return 0;
}
