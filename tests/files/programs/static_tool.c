/* File operations for a program that is linked statically: static_tool OPERATION PATH [OTHER] */
#include <dirent.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static int put(const char *path, const char *mode, const char *text)
{
    FILE *file = fopen(path, mode);
    return !file || fputs(text, file) < 0 || fclose(file) != 0;
}

static int show(const char *path)
{
    FILE *file = fopen(path, "r");
    if (!file)
        return 1;
    for (int byte; (byte = getc(file)) != EOF;)
        putchar(byte);
    int failed = ferror(file);
    fclose(file);
    return failed;
}

static int list(const char *path)
{
    DIR *folder = chdir(path) == 0 ? opendir(".") : NULL;
    if (!folder)
        return 1;
    struct stat status;
    for (const struct dirent *entry; (entry = readdir(folder));)
        if (strlen(entry->d_name) == 1 && lstat(entry->d_name, &status) == 0)
            printf("%s %ld\n", entry->d_name, S_ISREG(status.st_mode) ? (long)status.st_size : -1);
    return closedir(folder);
}

static int operate(char **words)
{
    const char *operation = words[0], *path = words[1], *other = words[2];
    if (!strcmp(operation, "w") || !strcmp(operation, "a") || !strcmp(operation, "wx"))
        return put(path, operation, other) || show(path);
    if (!strcmp(operation, "show"))
        return show(path);
    if (!strcmp(operation, "list"))
        return list(path);
    if (!strcmp(operation, "mkdir"))
        return mkdir(path, 0777);
    if (!strcmp(operation, "rename"))
        return rename(path, other);
    if (!strcmp(operation, "remove"))
        return remove(path);
    return strcmp(operation, "exec") != 0 || execv(path, words + 1);
}

static void *in_thread(void *words)
{
    return operate(words) ? words : NULL;
}

int main(int argc, char **argv)
{
    pthread_t thread;
    void *failed = NULL;
    if (argc < 3 || pthread_create(&thread, NULL, in_thread, argv + 1) != 0)
        return 2;
    pthread_join(thread, &failed);
    return failed != NULL;
}
