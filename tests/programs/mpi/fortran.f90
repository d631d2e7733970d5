program fortran
    use mpi
    implicit none
    integer :: ranks, request, error
    real :: total
    real, asynchronous :: later

    call MPI_Init(error)
    call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
    total = 1.5
    later = 2.5
    call MPI_Iallreduce(MPI_IN_PLACE, later, 1, MPI_REAL, MPI_SUM, MPI_COMM_WORLD, request, error)
    call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_REAL, MPI_SUM, MPI_COMM_WORLD, error)
    call MPI_Wait(request, MPI_STATUS_IGNORE, error)
    if (abs(total - 1.5 * ranks) + abs(later - 2.5 * ranks) > 0) error stop 99
    print '(a)', 'ok'
    call MPI_Finalize(error)
end program
