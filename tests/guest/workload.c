/*
 * A program that knows nothing of Moorage, and uses memory in a known pattern.
 *
 *   workload MIB [hot=SHARE] [noise=SHARE] [grain=KIB] [stream=1] [idle=1] [huge=0|1] [pin=MIB]
 *            [fork=1] [bind=NODE] [start=NODE] [write=0] [seed=N]
 *
 * It touches its cold part, then its hot part, which is scattered in pieces of `grain`, and then
 * accesses memory at random: `noise` of the time in the cold part. SIGUSR1 moves the hot part.
 * With `start`, its memory begins on that node, and has no policy of its own afterwards.
 * Four times a second it prints where the kernel says that its next accesses would land:
 *
 *   SECONDS PHASE ACCESSES LONGEST_PAUSE_MS SHARE_OF_NODE_0 ... SHARE_OF_NODE_3
 */
#define _GNU_SOURCE
#include <linux/io_uring.h>
#include <linux/mempolicy.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

enum { PAGE = 4096, HUGE_PAGE = 2 << 20, NODES = 4, SAMPLES = 2000, BURST = 4096 };

static char *memory, **arguments;
static size_t size, grain, pieces, hot;
static uint32_t *order, noise;
static uint64_t state;
static volatile sig_atomic_t moves;

static double option(const char *name, double otherwise)
{
	for (char **word = arguments; *word; word++)
		if (!strncmp(*word, name, strlen(name)) && (*word)[strlen(name)] == '=')
			return atof(*word + strlen(name) + 1);
	return otherwise;
}

static void check(int ok, const char *what)
{
	if (!ok) {
		perror(what);
		exit(1);
	}
}

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static inline uint64_t draw(void)
{
	state ^= state << 13;
	state ^= state >> 7;
	return state ^= state << 17;
}

static void shuffle(void)
{
	for (size_t i = pieces - 1; i > 0; i--) {
		size_t other = draw() % (i + 1);
		uint32_t piece = order[i];

		order[i] = order[other];
		order[other] = piece;
	}
}

static inline char *next_address(void)
{
	uint64_t bits = draw(), which = bits >> 32;
	size_t place = (bits & 1023) < noise ? hot + (which * (pieces - hot) >> 32) : which * hot >> 32;

	return memory + order[place] * grain + ((bits >> 10) & (grain - 1));
}

static void touch(size_t first, size_t last)
{
	char *wanted = calloc(pieces, 1);

	for (size_t place = first; place < last; place++)
		wanted[order[place]] = 1;
	for (size_t offset = 0; offset < size; offset += PAGE)
		if (wanted[offset / grain])
			memory[offset] = 1;
	free(wanted);
}

static void pin(size_t bytes)
{
	struct io_uring_params parameters = {0};
	struct iovec buffer = {memory, bytes};
	long ring = syscall(SYS_io_uring_setup, 1, &parameters);

	check(ring >= 0 && !syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS, &buffer, 1),
	      "pin");
}

static void report(double seconds, int phase, uint64_t accesses, double pause)
{
	static void *pages[SAMPLES];
	static int nodes[SAMPLES];
	int counts[NODES] = {0};

	for (int i = 0; i < SAMPLES; i++)
		pages[i] = next_address();
	check(!syscall(SYS_move_pages, 0, SAMPLES, pages, NULL, nodes, 0), "move_pages");
	for (int i = 0; i < SAMPLES; i++)
		if (nodes[i] >= 0 && nodes[i] < NODES)
			counts[nodes[i]]++;
	printf("%.2f %d %lu %.0f", seconds, phase, accesses, pause * 1000);
	for (int node = 0; node < NODES; node++)
		printf(" %.4f", (double)counts[node] / SAMPLES);
	printf("\n");
}

static void on_signal(int number)
{
	moves += number == SIGUSR1;
}

static void prepare(void)
{
	const int node = option("bind", option("start", -1));
	unsigned long bound = node < 0 ? 0 : 1UL << node;

	grain = option("grain", HUGE_PAGE >> 10) * 1024;
	pieces = size / grain;
	hot = pieces * option("hot", 1);
	noise = 1024 * option("noise", 0);
	state = 0x9E3779B97F4A7C15 * (uint64_t)(1 + option("seed", 0));
	order = malloc(pieces * sizeof(*order));
	memory = mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	check(order && memory != MAP_FAILED, "mmap");
	memory += -(uintptr_t)memory % HUGE_PAGE;
	if (option("huge", -1) >= 0)
		check(!madvise(memory, size, option("huge", 0) ? MADV_HUGEPAGE : MADV_NOHUGEPAGE), "madvise");
	if (bound)
		check(!syscall(SYS_mbind, memory, size, MPOL_BIND, &bound, 64, 0), "mbind");
	for (size_t piece = 0; piece < pieces; piece++)
		order[piece] = piece;
	shuffle();
	touch(hot, pieces);
	touch(0, hot);
	if (option("pin", 0))
		pin((size_t)option("pin", 0) << 20);
	if (option("start", -1) >= 0)
		check(!syscall(SYS_mbind, memory, size, MPOL_DEFAULT, NULL, 0, 0), "mbind");
	if (option("fork", 0) && !fork())
		for (;;)
			pause();
}

int main(int count, char **words)
{
	uint64_t accesses = 0;
	size_t offset = 0;
	int phase = 0;

	check(count > 1, "usage: workload MIB [NAME=VALUE...]");
	arguments = words + 2;
	size = (size_t)atol(words[1]) << 20;
	setvbuf(stdout, NULL, _IOLBF, 0);
	signal(SIGUSR1, on_signal);
	printf("pid %d\n", getpid());
	prepare();

	const int streams = option("stream", 0), idles = option("idle", 0), writes = option("write", 1);
	double began = now(), last = began, due = began, pause = 0;

	for (;;) {
		double time = now();

		if (time - last > pause)
			pause = time - last;
		if (phase != moves) {
			shuffle();
			phase = moves;
			began = due = time;
		}
		if (time >= due) {
			report(time - began, phase, accesses, pause);
			due = time + 0.25;
			pause = 0;
			time = now();
		}
		last = time;
		if (idles) {
			usleep(250000);
			continue;
		}
		for (int i = 0; i < BURST; i++) {
			volatile char *address = streams ? memory + offset : next_address();

			if (writes)
				++*address;
			else
				(void)*address;
			offset = offset + 64 < size ? offset + 64 : 0;
		}
		accesses += BURST;
	}
}
