/*
 * --gpu-mem. slurmstepd records the job's share in RUN_DIR/gpus, asks the node daemon for the
 * variables that tell and enforce it, and passes the daemon's words on to the job's log.
 * moorage/protocol/gpu.py lays the exchange down. Without a daemon the step runs all the same.
 */
#include "moorage.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

/* The most that a hung daemon can delay a step's start, and its end. */
#define START_MS 15000
#define END_MS 5000
#define REDIAL_MS 500
#define PLAIN "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789=,._+-:/()"
#define LEAVE "{\"type\":\"leave\"}"

static char record[PATH_MAX], socket_path[SOCKET_PATH_BYTES];
static bool recorded, is_first_node, is_lent, relaying;
static char greeting[512];
static unsigned long long share_mib;
static pthread_t relay;
static int ending;

/* job_submit.lua never sees a step. */
bool allow_share(void)
{
	static const char *const variables[] = {FLAG_VARIABLE "gpu_mem", FLAG_VARIABLE "gpu_role"};

	for (int i = 0; i < 2 && is_step(); i++) {
		const char *own = flags[GPU_MEM + i], *jobs = getenv(variables[i]);

		if (own && (jobs ? strcasecmp(own, jobs) : !getenv("MOORAGE_GPU_MEM"))) {
			slurm_error("moorage: --gpu-mem and --gpu-role are for a whole job, and its steps "
				    "have its share; give them to sbatch or salloc");
			return false;
		}
	}
	return true;
}

/* As in `shard:6(IDX:1)`, or from Slurm 23.11 `shard:6(0/8,6/8)`. */
static const char *shards_here(const slurm_job_info_t *job)
{
	const char *node = getenv("SLURMD_NODENAME");
	void *nodes = slurm_hostlist_create(job->nodes);
	int index = job->gres_detail_cnt > 1 && nodes && node ? slurm_hostlist_find(nodes, node) : 0;

	slurm_hostlist_destroy(nodes);
	return index >= 0 && (uint32_t)index < job->gres_detail_cnt && job->gres_detail_str[index] ?
		job->gres_detail_str[index] : "";
}

static void write_record(const slurm_job_info_t *job, const char *base)
{
	const char *entries = job->admin_comment ? strstr(job->admin_comment, "moorage/1:") : NULL;
	const char *share = entries ? strstr(entries, "gpu=") : NULL, *shards = shards_here(job);
	char folder[PATH_MAX];
	int fd;

	if (!share || !FITS(folder, "%s/gpus", base) || !make_folder(base, 0755) ||
	    !make_folder(folder, 0700))
		return;
	share_mib = strtoull(share + strlen("gpu="), NULL, 10);
	fd = open(record, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600);
	if (fd < 0)
		return;
	recorded = true;
	dprintf(fd, "{\"uid\":%u,\"stepd\":%d,\"restarts\":%u,\"nodes\":%u,\"is_first_node\":%s,"
		"\"request\":\"%.*s\",\"shards\":\"%.*s\"}\n",
		job->user_id, getpid(), job->restart_cnt, job->num_nodes, is_first_node ? "true" : "false",
		(int)strspn(share, PLAIN), share, (int)strspn(shards, PLAIN), shards);
	close(fd);
}

/* The flags are the user's to change, so the share is read from the controller. */
void record_share(spank_t spank, const char *run_dir)
{
	char base[PATH_MAX], shards[32];
	uint32_t id, step, node = 0;
	job_info_msg_t *jobs;

	if (!flags[GPU_MEM] && spank_getenv(spank, "SLURM_SHARDS_ON_NODE", shards, sizeof(shards)))
		return;
	if (!locate_run_dir(run_dir, base) || spank_get_item(spank, S_JOB_ID, &id) ||
	    spank_get_item(spank, S_JOB_STEPID, &step) || step == SLURM_EXTERN_CONT ||
	    !FITS(socket_path, "%s/gpus.sock", base) ||
	    !FITS(record, "%s/gpus/%u.%u", base, id, step) ||
	    slurm_load_job(&jobs, id, SHOW_ALL | SHOW_DETAIL))
		return;
	spank_get_item(spank, S_JOB_NODEID, &node);
	is_first_node = node == 0;
	for (uint32_t i = 0; i < jobs->record_count; i++)
		if (jobs->job_array[i].job_id == id)
			write_record(&jobs->job_array[i], base);
	slurm_free_job_info_msg(jobs);
}

/* The length of the next packet, which is ended with a null. Zero if none came. */
static size_t receive(int fd, char *packet, size_t size, int wait_ms)
{
	struct pollfd daemon = {.fd = fd, .events = POLLIN};
	ssize_t got = fd >= 0 && poll(&daemon, 1, wait_ms) > 0 ? recv(fd, packet, size - 1, 0) : 0;

	got = got > 0 && packet[0] != '{' ? got : 0;
	packet[got] = '\0';
	return got;
}

static void export_variable(spank_t spank, char *name)
{
	char *value = strchr(name, '='), own[16384], *joined;
	int found;

	if (!value)
		return;
	*value++ = '\0';
	found = strcmp(name, "PYTHONPATH") ? ESPANK_ENV_NOEXIST :
		spank_getenv(spank, name, own, sizeof(own));
	if (found == ESPANK_ENV_NOEXIST || (!found && !*own)) {
		spank_setenv(spank, name, value, 1);
	} else if (!found && !strstr(own, value) && asprintf(&joined, "%s:%s", value, own) > 0) {
		spank_setenv(spank, name, joined, 1);
		free(joined);
	}
}

void export_share(spank_t spank)
{
	char answer[8192], bytes[32];
	bool is_told;
	size_t size;
	int fd;

	if (!recorded)
		return;
	is_told = !is_first_node || !spank_getenv(spank, "MOORAGE_GPU_MEM", bytes, sizeof(bytes));
	snprintf(bytes, sizeof(bytes), "%llu", share_mib << 20);
	spank_setenv(spank, "MOORAGE_GPU_MEM", bytes, 1);
	spank_setenv(spank, "MOORAGE_GPU_ENFORCEMENT", "none", 1);
	spank_setenv(spank, "MOORAGE_GPU_SOCKET", socket_path, 1);
	spank_unsetenv(spank, "MOORAGE_GPU_ALLOCATOR");
	fd = greet_daemon(socket_path, "start");
	size = receive(fd, answer, sizeof(answer), START_MS);
	close(fd);
	if (!size && !is_told)
		snprintf(greeting, sizeof(greeting), "this job may use %llu MiB of its GPU; nothing "
			 "enforces that until the node daemon answers", share_mib);
	for (char *entry = answer, *next; entry < answer + size; entry = next) {
		next = entry + strlen(entry) + 1;
		if (*entry == '=')
			snprintf(greeting, sizeof(greeting), "%s", entry + 1);
		else if (!strcmp(entry, "wait"))
			is_lent = true;
		else
			export_variable(spank, entry);
	}
}

/* In the task's own process, so that a job which is cancelled meanwhile ends as any other. */
void await_share(void)
{
	struct sigaction ends = {.sa_handler = SIG_DFL}, handled;
	sigset_t term, blocked;
	char word[16];
	int fd;

	if (!is_lent || (fd = greet_daemon(socket_path, "wait")) < 0)
		return;
	/* proctrack/linuxproc signals no process that is still called slurmstepd. */
	prctl(PR_SET_NAME, "moorage-wait");
	sigemptyset(&term);
	sigaddset(&term, SIGTERM);
	sigaction(SIGTERM, &ends, &handled);
	sigprocmask(SIG_UNBLOCK, &term, &blocked);
	while (receive(fd, word, sizeof(word), START_MS))
		;
	sigprocmask(SIG_SETMASK, &blocked, NULL);
	sigaction(SIGTERM, &handled, NULL);
	close(fd);
}

static void *relay_log(void *unused)
{
	struct pollfd watched[] = {{.fd = ending, .events = POLLIN}, {.fd = -1, .events = POLLIN}};
	int *daemon = &watched[1].fd;
	char line[2048];

	do {
		if (watched[1].revents && receive(*daemon, line, sizeof(line), 0)) {
			slurm_spank_log("moorage: %s", line);
		} else if (watched[1].revents) {
			close(*daemon);
			*daemon = -1;
		} else if (*daemon < 0) {
			*daemon = greet_daemon(socket_path, "log");
		}
		watched[0].revents = watched[1].revents = 0;
		poll(watched, 2, *daemon < 0 ? REDIAL_MS : -1);
	} while (!watched[0].revents);
	if (*daemon < 0)
		*daemon = greet_daemon(socket_path, "log");
	if (send(*daemon, LEAVE, strlen(LEAVE), MSG_NOSIGNAL) > 0)
		while (receive(*daemon, line, sizeof(line), END_MS))
			slurm_spank_log("moorage: %s", line);
	close(*daemon);
	return unused;
}

/* After the last fork, so that no task inherits a lock that the thread holds. */
void start_share_log(spank_t spank)
{
	static uint32_t forked;
	uint32_t tasks = 0;
	sigset_t all, before;

	if (!recorded || spank_get_item(spank, S_JOB_LOCAL_TASK_COUNT, &tasks) || ++forked != tasks ||
	    (ending = eventfd(0, EFD_CLOEXEC)) < 0)
		return;
	if (*greeting)
		slurm_spank_log("moorage: %s", greeting);
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	relaying = !pthread_create(&relay, NULL, relay_log, NULL);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void stop_relay(void)
{
	if (relaying && !eventfd_write(ending, 1))
		pthread_join(relay, NULL);
	relaying = false;
}

void end_share_log(spank_t spank)
{
	static uint32_t exited;
	uint32_t tasks = 0;

	if (relaying && !spank_get_item(spank, S_JOB_LOCAL_TASK_COUNT, &tasks) && ++exited == tasks)
		stop_relay();
}

void remove_share_record(void)
{
	/* Slurm unloads the plugin next, and a step that failed to start has had no exits. */
	stop_relay();
	if (recorded)
		unlink(record);
}
