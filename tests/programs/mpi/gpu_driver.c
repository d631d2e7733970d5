/* Built under the name of UCX's CUDA transport, whose presence means that MPI may be given GPU pointers. */
int pretend_gpu_transport;
