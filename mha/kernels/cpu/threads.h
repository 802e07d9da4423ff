// OpenMP's two queries, or their answers for one thread in a build without it.
#ifndef MHA_KERNELS_CPU_THREADS_H_
#define MHA_KERNELS_CPU_THREADS_H_

#ifdef _OPENMP
#include <omp.h>
#else
static inline int omp_get_max_threads(void) { return 1; }
static inline int omp_get_thread_num(void) { return 0; }
#endif

#endif  // MHA_KERNELS_CPU_THREADS_H_
