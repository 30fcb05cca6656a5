/* Runs an artifact with no Python. The generated `job.h` has its memory and defines `job`. */

typedef long word;

static void send(const void *data, word size);
static void start_pool(word *pool, word threads);

#include "job.h"

#ifndef BARE_METAL

#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>

extern word WORK(word *pool, word thread);
static word *shared_pool;

static void send(const void *data, word size) { fwrite(data, 1, size, stdout); }
static void *serve(void *thread) { return (void *)WORK(shared_pool, (word)thread); }
static int wait_for(sem_t *lock, int blocking) { return sem_wait(lock) == 0; }

static void start_pool(word *pool, word threads) {
  static sem_t locks[MOST_THREADS];
  shared_pool = pool;
  pool[POOL_WAIT] = (word)wait_for;
  pool[POOL_WAKE] = (word)sem_post;
  for (word number = 1; number < threads; number++) {
    pthread_t thread;
    sem_init(&locks[number], 0, 0);
    pool[FIRST_LOCK + number * LINE] = (word)&locks[number];
    pthread_create(&thread, 0, serve, (void *)number);
  }
}

int main(void) { job(); }

#else

#include <elf.h>

extern const Elf64_Rela __rela_iplt_start[], __rela_iplt_end[];

static void out(short port, char byte) { asm volatile("outb %0, %1" ::"a"(byte), "Nd"(port)); }

static void say(short port, const char *text) {
  while (*text) out(port, *text++);
}

/* Bochs prints what port E9 gets among its own messages, so the bytes go as text. */
static void send(const void *data, word size) {
  for (const unsigned char *byte = data; size--; byte++) {
    out(0xE9, "0123456789abcdef"[*byte >> 4]);
    out(0xE9, "0123456789abcdef"[*byte & 15]);
  }
}

static void start_pool(word *pool, word threads) {}

/* The boot sector calls this, so it does the little start-up that the C library's maths needs. */
int main(void) {
  static char thread_storage[8192];
  asm volatile("wrmsr" ::"c"(0xC0000100), "a"(thread_storage + 4096), "d"(0));
  for (const Elf64_Rela *choice = __rela_iplt_start; choice != __rela_iplt_end; choice++)
    *(word *)choice->r_offset = ((word(*)(void))choice->r_addend)();
  say(0xE9, "<results>");
  job();
  say(0xE9, "</results>\n");
  say(0x8900, "Shutdown");
}

#endif
