/* The rank agent runs one rank. It forwards the rank's output and signals, reports how the rank ended, and
 * ends the processes that the rank leaves behind. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* Variables for an agent under a starter: its working folder, CUDA_VISIBLE_DEVICES, and whether the
 * supervisor can signal it. If the supervisor can, the rank's output travels as control messages. */
#define HVD_FOLDER_VARIABLE "_HVDSHIM_FOLDER"
#define HVD_DEVICES_VARIABLE "_HVDSHIM_DEVICES"
#define HVD_SUPERVISED_VARIABLE "_HVDSHIM_SUPERVISED"

#define HVD_AGENT_NAME "rank-agent"

/* The agent guard forwards each signal with this value, which says who sent it. */
typedef enum { HVD_FROM_LAUNCHER, HVD_FROM_ELSEWHERE } HvdSender;

/* agent_guard.c. Starts the agent, and returns the status to exit with. All signals must be blocked. */
int hvd_agent_guard(char **command, pid_t parent, int messages);

/* rank_agent.c. Returns the status to exit with. */
int hvd_agent_run(char **command, pid_t agent_guard, int messages);

/* stdin_sink.c. Returns the descriptor for the rank's standard input. Logs a failure, and returns -1. */
int hvd_sink_open(int rank, int messages);

/* Call these after forking the rank, and after its end. An agent without a launcher removes the mailbox. */
void hvd_sink_start(void);
void hvd_sink_finish(bool is_orphan);
