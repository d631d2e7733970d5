/* Adasum joins two vectors into (1 - a.b / 2a.a) a + (1 - a.b / 2b.b) b: their sum if they are orthogonal,
 * and their mean if they are equal. Ranks are joined in pairs up a tree, and one without a partner moves up
 * as it is.
 *
 * The result is a weighted sum of the ranks' vectors, and the weights follow from their dot products alone.
 */
#pragma once

/* `dots` is the `ranks` x `ranks` matrix of the vectors' dot products. */
void hvd_adasum_weights(const double *dots, int ranks, double *weights);
