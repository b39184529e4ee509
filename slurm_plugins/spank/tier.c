/*
 * --mem-tier. slurmstepd records the step in RUN_DIR/tiers, and each task asks the node daemon for
 * its memory policy, which survives exec and so holds in a container too. daemons/node/tiers/
 * has the other ends. Without an answer the task starts as any other.
 */
#include "moorage.h"

#include <ctype.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

/* The most that a hung daemon can delay a task. Hundreds may ask at once. */
#define ANSWER_MS 5000
#define MAX_NODES 1024
#define WORD_BITS (8 * sizeof(unsigned long))
/* Older headers lack some of the kernel's names. */
enum { POLICY_DEFAULT = 0, POLICY_INTERLEAVE = 3, POLICY_LOCAL = 4, POLICY_WEIGHTED = 6 };
/* Shows in numa_maps, where it tells this policy from one that the program has set. */
#define STATIC_NODES (1 << 15)

static const char *const CLASSES[] = {"latency", "bandwidth", "capacity", "short", NULL};
static struct sockaddr_un daemon_address = {.sun_family = AF_UNIX};
static char record[PATH_MAX], summary[PATH_MAX];
static bool recorded, summarises;

static const char *tier_class(void)
{
	for (int i = 0; CLASSES[i]; i++)
		if (!strcasecmp(CLASSES[i], flags[MEM_TIER]))
			return CLASSES[i];
	return NULL;
}

/* job_submit.lua never sees a step. */
bool allow_tier(void)
{
	if (spank_context() != S_CTX_LOCAL)
		return true;
	if (flags[MEM_TIER] && !tier_class())
		slurm_error("moorage: --mem-tier: not a class; write latency, bandwidth, capacity or short");
	else if (flags[MEM_INPUT] && !flags[MEM_TIER])
		slurm_error("moorage: --mem-input: say how the job uses memory, with --mem-tier");
	else
		return true;
	return false;
}

void record_tier(spank_t spank, const char *run_dir)
{
	char base[PATH_MAX], folder[PATH_MAX];
	uint32_t job, step;
	uid_t uid;
	int fd;

	if (!tier_class() || !locate_run_dir(run_dir, base) || spank_get_item(spank, S_JOB_ID, &job) ||
	    spank_get_item(spank, S_JOB_STEPID, &step) || step == SLURM_EXTERN_CONT ||
	    spank_get_item(spank, S_JOB_UID, &uid) || !FITS(folder, "%s/tiers", base) ||
	    !FITS(daemon_address.sun_path, "%s/tiers.sock", base) ||
	    !FITS(record, "%s/%u.%u", folder, job, step) || !FITS(summary, "%s/%u.summary", folder, job) ||
	    !make_folder(base, 0755) || !make_folder(folder, 0700))
		return;
	fd = open(record, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600);
	if (fd < 0)
		return;
	recorded = true;
	dprintf(fd, "{\"uid\":%u,\"stepd\":%d,\"kind\":\"%s\"}\n", uid, getpid(), tier_class());
	close(fd);
}

/* The log gets one summary: from the script if that has the flag, else from a step's first node. */
void export_tier(spank_t spank)
{
	uint32_t node = 0, step = 0;
	char folder[PATH_MAX], first[8];

	if (!recorded)
		return;
	/* Steps find the inputs where the script did, even after a cd. */
	if (flags[MEM_INPUT] && !inherited(spank, "MOORAGE_FLAG_INPUT", flags[MEM_INPUT]) &&
	    getcwd(folder, sizeof(folder))) {
		spank_setenv(spank, "MOORAGE_FLAG_INPUT", flags[MEM_INPUT], 1);
		spank_setenv(spank, "MOORAGE_FLAG_INPUT_DIR", folder, 1);
	}
	if (!spank_getenv(spank, "MOORAGE_FLAG_SUMMARY", first, sizeof(first)))
		return;
	spank_get_item(spank, S_JOB_NODEID, &node);
	spank_get_item(spank, S_JOB_STEPID, &step);
	summarises = node == 0;
	if (step == SLURM_BATCH_SCRIPT)
		spank_setenv(spank, "MOORAGE_FLAG_SUMMARY", "1", 1);
}

/* `1`, the home folder, the working folder and the inputs, each ending in a null. */
static bool ask(spank_t spank, char *answer, size_t size)
{
	struct pollfd daemon = {.events = POLLIN};
	char home[PATH_MAX], folder[PATH_MAX], *request;
	ssize_t got = 0;
	int length;

	if (spank_getenv(spank, "HOME", home, sizeof(home)))
		home[0] = '\0';
	if (spank_getenv(spank, "MOORAGE_FLAG_INPUT_DIR", folder, sizeof(folder)))
		folder[0] = '\0';
	length = asprintf(&request, "1%c%s%c%s%c%s", 0, home, 0, folder, 0,
			  flags[MEM_INPUT] ? flags[MEM_INPUT] : "");
	if (length < 0)
		return false;
	daemon.fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	if (!connect(daemon.fd, (struct sockaddr *)&daemon_address, sizeof(daemon_address)) &&
	    send(daemon.fd, request, length + 1, MSG_NOSIGNAL) > 0 && poll(&daemon, 1, ANSWER_MS) > 0)
		got = recv(daemon.fd, answer, size - 1, 0);
	close(daemon.fd);
	free(request);
	answer[got > 0 ? got : 0] = '\0';
	return got > 0;
}

/* The answer is a mode and its nodes, as in `interleave 0 2`. Slurm has applied --mem-bind by now. */
void allocate_by_tier(spank_t spank)
{
	unsigned long nodes[MAX_NODES / WORD_BITS] = {0};
	char answer[8192], *rest;
	int mode;

	if (!recorded || !ask(spank, answer, sizeof(answer)) ||
	    syscall(SYS_get_mempolicy, &mode, NULL, 0, NULL, 0) || mode != POLICY_DEFAULT)
		return;
	for (rest = answer + strcspn(answer, " "); *rest == ' ' && isdigit((unsigned char)rest[1]);) {
		unsigned long node = strtoul(rest, &rest, 10);

		if (node < MAX_NODES)
			nodes[node / WORD_BITS] |= 1UL << node % WORD_BITS;
	}
	if (!strcmp(answer, "local"))
		syscall(SYS_set_mempolicy, POLICY_LOCAL, NULL, 0);
	else if (!strncmp(answer, "interleave ", 11))
		syscall(SYS_set_mempolicy, POLICY_INTERLEAVE | STATIC_NODES, nodes, MAX_NODES + 1);
	else if (!strncmp(answer, "weighted ", 9))
		syscall(SYS_set_mempolicy, POLICY_WEIGHTED | STATIC_NODES, nodes, MAX_NODES + 1);
}

void summarise_tier(spank_t spank)
{
	static uint32_t exited;
	uint32_t tasks = 0;
	char line[1024];
	FILE *file;

	if (!summarises || spank_get_item(spank, S_JOB_LOCAL_TASK_COUNT, &tasks) || ++exited != tasks ||
	    !(file = fopen(summary, "re")))
		return;
	while (fgets(line, sizeof(line), file))
		slurm_spank_log("%.*s", (int)strcspn(line, "\n"), line);
	fclose(file);
}

void remove_tier_record(void)
{
	if (recorded)
		unlink(record);
}
