#include "config/text_file.h"
#include "launch/hosts/hosts.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

enum { MOST_ENTRIES = 65536, ENTRY_MAX = 512 };

static const char blank[] = " \t\r\f\v";

bool hvd_hosts_refuse(HvdHosts *hosts, const char *format, ...)
{
    char why[HVD_HOSTS_WHY_MAX]; /* the old reason may be an argument */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(why, sizeof why, format, arguments);
    va_end(arguments);
    memcpy(hosts->why, why, sizeof why);
    return false;
}

/* A name is passed to ssh and written to mpirun's host file, so it must not look like an option or syntax. */
static bool is_name(const char *name, size_t length)
{
    for (size_t i = 0; i < length; i++) {
        bool begins = !i || name[i - 1] == '@';
        if (!isalnum((unsigned char)name[i]) && !(name[i] && strchr(begins ? ":_" : ":_.-@", name[i])))
            return false;
    }
    return length && name[length - 1] != '@';
}

int hvd_hosts_find(const HvdHosts *hosts, const char *name, size_t length)
{
    int index = hosts->count - 1;
    while (index >= 0 &&
           (hosts->at[index].name[length] || strncasecmp(hosts->at[index].name, name, length) != 0))
        index--;
    return index;
}

bool hvd_hosts_add(HvdHosts *hosts, const char *name, size_t length, long slots)
{
    if (length >= HVD_HOST_NAME_MAX)
        return hvd_hosts_refuse(hosts, "a host's name has at most %d characters", HVD_HOST_NAME_MAX - 1);
    if (!is_name(name, length))
        return hvd_hosts_refuse(hosts, "\"%.*s\" is not the name or address of a host", (int)length, name);
    if (++hosts->entries > MOST_ENTRIES)
        return hvd_hosts_refuse(hosts, "there are more than %d entries", MOST_ENTRIES);
    int index = hvd_hosts_find(hosts, name, length);
    if (index < 0 && hosts->count == HVD_MOST_HOSTS)
        return hvd_hosts_refuse(hosts, "there are more than %d hosts", HVD_MOST_HOSTS);
    if (index >= 0 && hosts->discovered_slots)
        hosts->at[index].slots = 0;
    if (slots < 0 || slots > HVD_MOST_SLOTS - (index < 0 ? 0 : hosts->at[index].slots))
        return hvd_hosts_refuse(hosts, "%.*s has more than %d slots", (int)length, name, HVD_MOST_SLOTS);
    if (index < 0) {
        hosts->at[index = hosts->count++] = (HvdHost){0};
        memcpy(hosts->at[index].name, name, length);
    }
    hosts->at[index].slots += (int)slots;
    return true;
}

static const char *trimmed(const char *at)
{
    return at + strspn(at, blank);
}

/* If the text continues with `word`, `mark` and a number, reads the number and moves past it. */
static bool take_number(const char **at, const char *word, char mark, long *number)
{
    const char *next = trimmed(*at);
    if (strncasecmp(next, word, strlen(word)) != 0 || *(next = trimmed(next + strlen(word))) != mark ||
        !isdigit((unsigned char)*(next = trimmed(next + 1))))
        return false;
    char *end = NULL;
    *number = strtol(next, &end, 10);
    *at = end;
    return true;
}

static bool parse_entry(HvdHosts *hosts, const char *entry)
{
    const char *name = entry, *at = entry + strcspn(entry, blank),
               *colon = memchr(entry, ':', (size_t)(at - entry));
    size_t length = (size_t)(at - name);
    if (*entry == '[' && strchr(entry, ']')) {
        at = strchr(++name, ']') + 1;
        length = (size_t)(at - 1 - name);
    } else if (colon && colon == memrchr(entry, ':', length)) { /* more colons mean an IPv6 address */
        at = colon;
        length = (size_t)(at - name);
    }
    long slots = hosts->discovered_slots ? hosts->discovered_slots : 1, most = 0;
    bool counted = take_number(&at, "", ':', &slots) || take_number(&at, "slots", '=', &slots);
    if ((take_number(&at, "max_slots", '=', &most) || take_number(&at, "max-slots", '=', &most)) && !counted)
        slots = most;
    if (*trimmed(at))
        return hvd_hosts_refuse(
            hosts, "cannot read \"%.80s\"; write \"host slots=4\", \"host:4\" or \"[::1]:4\"", entry);
    return hvd_hosts_add(hosts, name, length, slots);
}

bool hvd_hosts_parse(HvdHosts *hosts, const char *text, const char *origin)
{
    bool has_lines = strchr(text, '\n');
    for (int line = 1; *(text = trimmed(text));) {
        char entry[ENTRY_MAX];
        int length = (int)strcspn(text, ",#\n");
        bool fits = snprintf(entry, sizeof entry, "%.*s", length, text) < ENTRY_MAX ||
                    hvd_hosts_refuse(hosts, "an entry has at most %d characters", ENTRY_MAX - 1);
        if (!fits || (length && !parse_entry(hosts, entry)))
            return has_lines ? hvd_hosts_refuse(hosts, "%.400s:%d: %s", origin, line, hosts->why)
                             : hvd_hosts_refuse(hosts, "%.400s: %s", origin, hosts->why);
        text = text[length] == '#' ? strchrnul(text, '\n') : text + length;
        line += *text == '\n';
        text += *text != '\0';
    }
    return hvd_hosts_slots(hosts) || hosts->discovered_slots ||
           hvd_hosts_refuse(hosts, "%.400s: names no host with a slot", origin);
}

bool hvd_hosts_load(HvdHosts *hosts, const char *path)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return hvd_hosts_refuse(hosts, "%.400s: cannot open it: %s", path, strerror(errno));
    const char *why = NULL;
    char *text = hvd_text_read(fd, &why);
    close(fd);
    bool valid = text ? hvd_hosts_parse(hosts, text, path)
                      : hvd_hosts_refuse(hosts, "%.400s: cannot read it: %s", path, why);
    free(text);
    return valid;
}

int hvd_hosts_slots(const HvdHosts *hosts)
{
    int slots = 0;
    for (int i = 0; i < hosts->count; i++)
        slots += hosts->at[i].slots;
    return slots;
}

int hvd_hosts_of_rank(const HvdHosts *hosts, int rank)
{
    int index = 0;
    while ((rank -= hosts->at[index].ranks) >= 0)
        index++;
    return index;
}

bool hvd_hosts_place(HvdHosts *hosts, int ranks, bool evenly)
{
    if (ranks > hvd_hosts_slots(hosts))
        return hvd_hosts_refuse(hosts, "%d ranks are wanted, and the hosts have %d slots in all", ranks,
                                hvd_hosts_slots(hosts));
    for (int i = 0; ranks; i = (i + 1) % hosts->count) {
        int more = MIN(hosts->at[i].slots - hosts->at[i].ranks, evenly ? 1 : ranks);
        hosts->at[i].ranks += more;
        ranks -= more;
    }
    int kept = 0;
    for (int i = 0; i < hosts->count; i++)
        if (hosts->at[i].ranks)
            hosts->at[kept++] = hosts->at[i];
    hosts->count = kept;
    return true;
}
