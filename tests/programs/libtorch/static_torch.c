/* Stands in for a program with libtorch linked in: it is large, and has the name of one of its classes. */
static const char bulk[17 << 20] = "N3c1019UndefinedTensorImplE";

int main(int argc, char **argv)
{
    (void)argv;
    return !bulk[argc];
}
