/* A steward's care for what its rank writes. */
#pragma once

#include "launch/run/notes.h"
#include "shim/base/identity.h"

#include <stdint.h>

/* The launcher's choices, as variables. The first holds any of these letters. */
#define HVD_OUTPUT_STYLE_VARIABLE "_HVDSHIM_OUTPUT_STYLE"
#define HVD_OUTPUT_FOLDER_VARIABLE "_HVDSHIM_OUTPUT_FOLDER"
enum { HVD_STYLE_TAGS = 't', HVD_STYLE_TIMES = 'm', HVD_STYLE_RANK_0_SPEAKS = '0' };

/* Gives what is to be the rank's standard output and error. Says why if it fails. */
bool hvd_output_open(HvdIdentity job, int ends[2]);

/* Once the rank has them. */
void hvd_output_start(const int ends[2]);

/* Passes on what is left. False if that is not done by `deadline`. */
bool hvd_output_finish(int64_t deadline);

void hvd_output_resize(void);
uint64_t hvd_output_bytes(void);

/* Once it has finished. */
bool hvd_output_has_failed(void);
void hvd_output_note_last_lines(int fd);
