// The BLAS in MLX's Linux wheel is some thirty times slower than the OpenBLAS in numpy's. With this
// library in LD_PRELOAD, MLX's float32 products go to numpy's, which takes 64-bit sizes.
#include <stdint.h>

extern "C" void scipy_cblas_sgemm64_(int order, int transpose_a, int transpose_b, int64_t m,
                                     int64_t n, int64_t k, float alpha, const float* a, int64_t lda,
                                     const float* b, int64_t ldb, float beta, float* c, int64_t ldc);

extern "C" void cblas_sgemm(int order, int transpose_a, int transpose_b, int m, int n, int k,
                            float alpha, const float* a, int lda, const float* b, int ldb,
                            float beta, float* c, int ldc) {
  scipy_cblas_sgemm64_(order, transpose_a, transpose_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
}
