/* Data-parallel training of a 784-512-256-10 network on Fashion-MNIST, in plain C and MPI.
 *
 *   train [EPOCHS [DATA_FOLDER]]
 *
 * Each rank takes its share of a batch. A layer's gradients are posted as soon as backward has made them. */
#include <arpa/inet.h>
#include <math.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

enum { PIXELS = 784, CLASSES = 10, LAYERS = 3, BATCH = 32, MOST_IMAGES = 60000 };
static const int widths[LAYERS + 1] = {PIXELS, 512, 256, CLASSES};

typedef struct {
    uint8_t *images, *labels;
    int count;
} Dataset;

typedef struct {
    int inputs, outputs;
    float *weights, *biases; /* weights[input][output] */
    float *weight_gradients, *bias_gradients;
} Layer;

static Layer layers[LAYERS];
static float *activations[LAYERS + 1], *errors[LAYERS + 1]; /* [sample][unit] */
static int rank, size;

static _Noreturn void die(const char *message, const char *subject)
{
    fprintf(stderr, "train: %s %s\n", message, subject);
    MPI_Abort(MPI_COMM_WORLD, 1);
    exit(1);
}

static void *allocate(size_t count, size_t each)
{
    void *memory = calloc(count, each);
    if (!memory)
        die("out of", "memory");
    return memory;
}

/* The same stream on every rank. */
static uint32_t random_number(void)
{
    static uint64_t state = 1;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(state >> 32);
}

/* An IDX file starts with its type and the length of each dimension, as big-endian words. */
static uint8_t *read_idx(const char *folder, const char *set, const char *kind, int dimensions, int *count)
{
    char path[4096];
    uint32_t header[4];
    snprintf(path, sizeof path, "%s/%s-%s-ubyte.gz", folder, set, kind);
    gzFile file = gzopen(path, "rb");
    if (!file || !gzfread(header, (size_t)(1 + dimensions) * sizeof *header, 1, file))
        die("cannot read", path);
    if (ntohl(header[1]) < BATCH || ntohl(header[1]) > MOST_IMAGES)
        die("expected 32 to 60,000 images in", path);
    *count = (int)ntohl(header[1]);
    size_t bytes = (size_t)*count * (dimensions == 1 ? 1 : PIXELS);
    uint8_t *data = allocate(bytes, 1);
    if (!gzfread(data, bytes, 1, file))
        die("cannot read", path);
    gzclose(file);
    return data;
}

static Dataset load(const char *folder, const char *set)
{
    Dataset data;
    int labels = 0;
    data.images = read_idx(folder, set, "images-idx3", 3, &data.count);
    data.labels = read_idx(folder, set, "labels-idx1", 1, &labels);
    if (labels != data.count)
        die("the numbers of images and labels differ in", folder);
    for (int i = 0; i < labels; i++)
        if (data.labels[i] >= CLASSES)
            die("a label is out of range in", folder);
    return data;
}

static void build_network(void)
{
    for (int l = 0; l <= LAYERS; l++) {
        activations[l] = allocate((size_t)BATCH * widths[l], sizeof(float));
        errors[l] = allocate((size_t)BATCH * widths[l], sizeof(float));
    }
    for (int l = 0; l < LAYERS; l++) {
        size_t outputs = (size_t)widths[l + 1], weights = (size_t)widths[l] * outputs;
        layers[l] = (Layer){widths[l],
                            widths[l + 1],
                            allocate(weights, sizeof(float)),
                            allocate(outputs, sizeof(float)),
                            allocate(weights, sizeof(float)),
                            allocate(outputs, sizeof(float))};
        for (size_t i = 0; i < weights; i++)
            layers[l].weights[i] = sqrtf(6.0F / (float)widths[l]) * ((float)random_number() * 0x1p-31F - 1);
    }
}

static float *row(float *matrix, int index, int width)
{
    return matrix + (size_t)index * (size_t)width;
}

static void add_scaled(float *restrict to, const float *restrict from, float scale, int count)
{
    for (int i = 0; i < count; i++)
        to[i] += scale * from[i];
}

static float dot(const float *a, const float *b, int count)
{
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

/* Lists the samples in which a unit is not zero. About half are, in images and after a ReLU alike. */
static int active_samples(const float *unit, int width, int samples, int active[BATCH])
{
    int count = 0;
    for (int s = 0; s < samples; s++) {
        active[count] = s;
        count += unit[(size_t)s * (size_t)width] != 0;
    }
    return count;
}

static void forward(const Dataset *data, const int *indices, int samples)
{
    for (int s = 0; s < samples; s++)
        for (int p = 0; p < PIXELS; p++)
            row(activations[0], s, PIXELS)[p] = (float)data->images[(size_t)indices[s] * PIXELS + p] / 255;
    for (int l = 0; l < LAYERS; l++) {
        int in = layers[l].inputs, out = layers[l].outputs, active[BATCH];
        for (int s = 0; s < samples; s++)
            memcpy(row(activations[l + 1], s, out), layers[l].biases, (size_t)out * sizeof(float));
        for (int i = 0; i < in; i++)
            for (int a = active_samples(activations[l] + i, in, samples, active); a--;)
                add_scaled(row(activations[l + 1], active[a], out), row(layers[l].weights, i, out),
                           row(activations[l], active[a], in)[i], out);
        for (int i = 0; l + 1 < LAYERS && i < samples * out; i++)
            activations[l + 1][i] = activations[l + 1][i] > 0 ? activations[l + 1][i] : 0;
    }
}

static int best_class(const float *scores)
{
    int best = 0;
    for (int c = 1; c < CLASSES; c++)
        best = scores[c] > scores[best] ? c : best;
    return best;
}

/* Softmax cross-entropy: sets the last layer's errors and returns the summed loss. */
static double score(const Dataset *data, const int *indices, int samples)
{
    double loss = 0;
    for (int s = 0; s < samples; s++) {
        float *scores = row(activations[LAYERS], s, CLASSES), *error = row(errors[LAYERS], s, CLASSES);
        float top = scores[best_class(scores)], total = 0;
        int label = data->labels[indices[s]];
        for (int c = 0; c < CLASSES; c++)
            total += error[c] = expf(scores[c] - top);
        for (int c = 0; c < CLASSES; c++)
            error[c] = (error[c] / total - (float)(c == label)) / BATCH;
        loss += logf(total) + top - scores[label];
    }
    return loss;
}

static void backward(int l, int samples)
{
    const Layer *layer = &layers[l];
    int in = layer->inputs, out = layer->outputs, active[BATCH];
    memset(layer->bias_gradients, 0, (size_t)out * sizeof(float));
    memset(errors[l], 0, (size_t)samples * (size_t)in * sizeof(float));
    for (int s = 0; s < samples; s++)
        add_scaled(layer->bias_gradients, row(errors[l + 1], s, out), 1, out);
    for (int i = 0; i < in; i++) {
        float *gradient = memset(row(layer->weight_gradients, i, out), 0, (size_t)out * sizeof(float));
        for (int a = active_samples(activations[l] + i, in, samples, active); a--;) {
            const float *error = row(errors[l + 1], active[a], out);
            add_scaled(gradient, error, row(activations[l], active[a], in)[i], out);
            if (l > 0)
                row(errors[l], active[a], in)[i] = dot(row(layer->weights, i, out), error, out);
        }
    }
}

static double train_step(const Dataset *data, const int *batch, float rate)
{
    int first = rank * BATCH / size, samples = (rank + 1) * BATCH / size - first;
    MPI_Request requests[2 * LAYERS], *request = requests;
    forward(data, batch + first, samples);
    double loss = score(data, batch + first, samples);
    for (int l = LAYERS - 1; l >= 0; l--) {
        const Layer *layer = &layers[l];
        backward(l, samples);
        MPI_Iallreduce(MPI_IN_PLACE, layer->bias_gradients, layer->outputs, MPI_FLOAT, MPI_SUM,
                       MPI_COMM_WORLD, request++);
        MPI_Iallreduce(MPI_IN_PLACE, layer->weight_gradients, layer->inputs * layer->outputs, MPI_FLOAT,
                       MPI_SUM, MPI_COMM_WORLD, request++);
    }
    MPI_Waitall(2 * LAYERS, requests, MPI_STATUSES_IGNORE);
    for (const Layer *layer = layers; layer < layers + LAYERS; layer++) {
        add_scaled(layer->weights, layer->weight_gradients, -rate, layer->inputs * layer->outputs);
        add_scaled(layer->biases, layer->bias_gradients, -rate, layer->outputs);
    }
    return loss;
}

static double train_epoch(const Dataset *data, int epoch, int epochs)
{
    static int order[MOST_IMAGES];
    for (int i = 0; i < data->count; i++) {
        int other = (int)(random_number() % (uint32_t)(i + 1));
        order[i] = order[other];
        order[other] = i;
    }
    double loss = 0;
    for (int at = 0; at + BATCH <= data->count; at += BATCH) {
        float done = ((float)epoch + (float)at / (float)data->count) / (float)epochs;
        loss += train_step(data, order + at, 0.1F * (1 - done));
    }
    MPI_Allreduce(MPI_IN_PLACE, &loss, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    return loss / (data->count - data->count % BATCH);
}

static double accuracy(const Dataset *data)
{
    int right = 0;
    for (int i = rank; i < data->count; i += size) {
        forward(data, &i, 1);
        right += best_class(activations[LAYERS]) == data->labels[i];
    }
    MPI_Allreduce(MPI_IN_PLACE, &right, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    return 100.0 * right / data->count;
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    char *end = "";
    long epochs = argc > 1 ? strtol(argv[1], &end, 10) : 2;
    if (*end || epochs < 1 || epochs > 1000)
        die("expected 1 to 1000 epochs, not", argv[1]);
    const char *folder = argc > 2 ? argv[2] : "/usr/share/datasets/fashion-mnist";
    Dataset train = load(folder, "train"), test = load(folder, "t10k");
    build_network();

    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int epoch = 0; epoch < epochs; epoch++) {
        double loss = train_epoch(&train, epoch, (int)epochs);
        if (rank == 0)
            printf("epoch %d loss %.6f\n", epoch + 1, loss);
    }
    double seconds = MPI_Wtime() - start, percent = accuracy(&test);
    if (rank == 0)
        printf("time training %.3f\naccuracy %.2f\n", seconds, percent);
    free(train.images);
    free(train.labels);
    free(test.images);
    free(test.labels);
    MPI_Finalize();
    return 0;
}
