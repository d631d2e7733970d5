/* Memory that is filled in when it is first read. The kernel does not fault on it as a program does, but
 * fails the call, so whoever hands it a buffer must ask first. */
#pragma once

/* Set by the owner of such memory, if there is any. It does nothing for other addresses. */
extern void (*_Atomic hvd_pages_fill)(const void *address);
