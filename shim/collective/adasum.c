#include "shim/collective/adasum.h"

#include <stddef.h>
#include <sys/param.h>

typedef struct {
    int first, end;
} Subtree;

static double dot(const double *dots, int ranks, const double *weights, Subtree a, Subtree b)
{
    double total = 0;
    for (int i = a.first; i < a.end; i++)
        for (int j = b.first; j < b.end; j++)
            total += weights[i] * weights[j] * dots[(size_t)i * (size_t)ranks + (size_t)j];
    return total;
}

static void shrink(double *weights, Subtree tree, double common, double square)
{
    for (int i = tree.first; square > 0 && i < tree.end; i++)
        weights[i] *= 1 - common / (2 * square);
}

void hvd_adasum_weights(const double *dots, int ranks, double *weights)
{
    for (int i = 0; i < ranks; i++)
        weights[i] = 1;
    for (int width = 1; width < ranks; width *= 2) {
        for (int first = 0; first + width < ranks; first += 2 * width) {
            Subtree a = {first, first + width}, b = {a.end, MIN(a.end + width, ranks)};
            double common = dot(dots, ranks, weights, a, b), a_square = dot(dots, ranks, weights, a, a),
                   b_square = dot(dots, ranks, weights, b, b);
            shrink(weights, a, common, a_square);
            shrink(weights, b, common, b_square);
        }
    }
}
