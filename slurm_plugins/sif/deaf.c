/*
 * Slurm sends a job's signals to every process of a step. The runtime's FUSE server would die of
 * them, and take the image away from a program that has just been asked to save.
 */
#include "launcher.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#define LOW_WORD (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? 4 : 0)
#define LOAD(field, at) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field) + (at))
#define RETURN(verdict) BPF_STMT(BPF_RET | BPF_K, verdict)
#define BIT(number) (1u << (number))

static const unsigned MEANT_FOR_THE_JOB = BIT(SIGHUP) | BIT(SIGINT) | BIT(SIGQUIT) | BIT(SIGUSR1) |
					  BIT(SIGUSR2) | BIT(SIGALRM) | BIT(SIGTERM) | BIT(SIGTSTP) |
					  BIT(SIGXCPU);

/*
 * For this process and all below it. Ignoring them is not enough: the runtime installs handlers,
 * which its children inherit as the default. So a filter makes each such call do nothing.
 */
void ignore_job_signals(void)
{
	struct sock_filter steps[] = {
		LOAD(nr, 0),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_rt_sigaction, 0, 9),
		/* Only asking for the handler is harmless. */
		LOAD(args[1], LOW_WORD),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, 0, 7, 0),
		LOAD(args[0], LOW_WORD),
		BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, 32, 5, 0),
		BPF_STMT(BPF_MISC | BPF_TAX, 0),
		BPF_STMT(BPF_LD | BPF_IMM, 1),
		BPF_STMT(BPF_ALU | BPF_LSH | BPF_X, 0),
		BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, MEANT_FOR_THE_JOB, 0, 1),
		RETURN(SECCOMP_RET_ERRNO | 0),
		RETURN(SECCOMP_RET_ALLOW),
	};
	struct sock_fprog filter = {sizeof(steps) / sizeof(*steps), steps};

	for (int number = 1; number < 32; number++)
		if (MEANT_FOR_THE_JOB & BIT(number))
			signal(number, SIG_IGN);
	if (!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
		prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter);
}
