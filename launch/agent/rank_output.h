/* The rank agent's handling of its rank's output: labels, timestamps, log files and the last lines. */
#pragma once

#include "launch/protocol/control_messages.h"
#include "shim/job/identity.h"

#include <stdint.h>

/* Variables in which the launcher passes its choices. The style holds any of the letters below. */
#define HVD_OUTPUT_STYLE_VARIABLE "_HVDSHIM_OUTPUT_STYLE"
#define HVD_OUTPUT_FOLDER_VARIABLE "_HVDSHIM_OUTPUT_FOLDER"
enum { HVD_STYLE_TAGS = 't', HVD_STYLE_TIMES = 'm', HVD_STYLE_RANK_0_SPEAKS = '0' };

/* Opens the descriptors that become the rank's standard output and error. Logs a failure. */
bool hvd_output_open(HvdIdentity job, int ends[2]);

/* Starts relaying. Call it once the rank has inherited `ends`. */
void hvd_output_start(const int ends[2]);

/* Relays the remaining output. Returns false if that is not done by `deadline`. */
bool hvd_output_finish(int64_t deadline);

void hvd_output_resize(void);
uint64_t hvd_output_bytes(void);

/* Call these after hvd_output_finish has succeeded. */
bool hvd_output_has_failed(void);
void hvd_output_send_last_lines(int fd);
