#include "shim/job/interpreter_args.h"

#include <string.h>

HvdScript hvd_interpreter_script(char **argv, bool is_python)
{
    HvdScript script = {0};
    /* To Python, "-" is standard input. */
    for (argv++; *argv && **argv == '-' && (argv[0][1] || !is_python); argv++) {
        char *flag = *argv + 1;
        for (; *flag && !strchr(is_python ? "-cmWX" : "-coO", *flag); flag++)
            if (strchr("EIsS", *flag) && !strchr(script.flags, *flag))
                script.flags[strlen(script.flags)] = *flag;
        if (*flag == 'c' || *flag == 'm') {
            script.option = *flag;
            script.arg = argv + !flag[1];
            script.name = flag[1] ? flag + 1 : argv[1];
            return script;
        }
        bool has_value = (*flag && *flag != '-' && !flag[1]) || !strcmp(*argv, "--check-hash-based-pycs");
        argv += has_value && argv[1];
    }
    script.arg = argv;
    script.name = *argv;
    return script;
}
