# Test builds. Sanitized and cross builds are this Makefile again, with another BUILD.

ON_CPU = $(filter-out shim/engine/device% shim/kernel/gpu.c,$(SHIM))
ENGINE = $(CONFIG) $(filter shim/engine/% shim/collective/% shim/kernel/% shim/base/log.c shim/base/digest.c shim/base/process.c,$(ON_CPU))
KERNELS = $(filter shim/kernel/%,$(ON_CPU))
UNIT = $(addprefix $(BUILD)/tests/test_,config kernel pack schedule engine)
MPI_PROGRAMS = fuzz legal faulty

$(BUILD)/tests/test_config: $(call objects,$(CONFIG))
$(BUILD)/tests/test_kernel: $(call objects,$(KERNELS) tests/unit/kernel_checks.c tests/unit/wide_kernels.c)
$(BUILD)/tests/test_pack: $(call objects,$(CONFIG) shim/kernel/gpu.c shim/base/cuda.c shim/base/log.c)
$(BUILD)/tests/test_schedule: $(call objects,shim/collective/ring.c shim/collective/butterfly.c)
$(BUILD)/tests/test_engine: $(call objects,$(ENGINE) tests/unit/cluster.c)
$(BUILD)/obj/tests/unit/wide_kernels.o: PRODUCT += -Wno-psabi -O0

$(BUILD)/tests/test_%: $(BUILD)/obj/tests/unit/test_%.o
	@mkdir -p $(@D)
	$(CC) $(PRODUCT) -o $@ $^ $(INIH) -lcmocka -lm

$(BUILD)/tests/kernel_main: $(call objects,$(KERNELS) tests/unit/kernel_checks.c tests/unit/kernel_main.c)
	@mkdir -p $(@D)
	$(CC) $(PRODUCT) -static -o $@ $^ -lm

MPI_TEST = -I. $(COMMON) -pthread -o $@ $< -lm

$(BUILD)/tests/openmpi4/%: tests/mpi/%.c tests/mpi/check.h tests/random.h
	@mkdir -p $(@D)
	$(MPICC) $(MPI_TEST)

$(BUILD)/tests/openmpi5/%: tests/mpi/%.c tests/mpi/check.h tests/random.h
	@mkdir -p $(@D)
	$(CC) -isystem $(MPI5)/include $(MPI_TEST) -L$(MPI5)/lib -Wl,-rpath,$(MPI5)/lib -lmpi

# GCC takes MPICH's MPI_STATUSES_IGNORE for an empty array.
$(BUILD)/tests/mpich/%: tests/mpi/%.c tests/mpi/check.h tests/random.h
	@mkdir -p $(@D)
	mpicc.mpich $(MPI_TEST) -Wno-stringop-overflow

$(BUILD)/tests/openmpi4/fortran: tests/mpi/fortran.f90
	@mkdir -p $(@D)
	mpif90.openmpi -o $@ $<

$(BUILD)/tests/mpich/fortran: tests/mpi/fortran.f90
	@mkdir -p $(@D)
	mpif90.mpich -o $@ $<

$(BUILD)/tests/libuct_cuda.so: tests/mpi/gpu_driver.c
$(BUILD)/tests/libwrong_clock.so: tests/mpi/wrong_clock.c
$(BUILD)/tests/libuct_cuda.so $(BUILD)/tests/libwrong_clock.so:
	@mkdir -p $(@D)
	$(CC) -shared -fPIC -o $@ $<

# One program for each libtorch. It is stripped, as a user's may be.
LIBTORCH_TESTS = $(foreach tool,torch torch21,$(if $(wildcard $(TOOLS)/$(tool)/bin/python),$(BUILD)/tests/$(tool)/trainer))
$(BUILD)/tests/%/trainer: $(wildcard tests/libtorch/*.cpp tests/libtorch/*.hpp)
	@mkdir -p $(@D)
	scripts/libtorch-c++ $(TOOLS)/$*/bin/python -Wall -Wextra $(WERROR) -O0 -s -o $@ tests/libtorch/trainer.cpp

VERIFY_TESTS = $(if $(wildcard $(TOOLS)/torch21/bin/python),$(BUILD)/tests/verify/with_libtorch)
$(BUILD)/tests/verify/with_libtorch: tests/verify/with_libtorch.cpp
	@mkdir -p $(@D)
	scripts/libtorch-c++ $(TOOLS)/torch21/bin/python -Wall -Wextra $(WERROR) -O0 -s -o $@ $<

$(BUILD)/tests/libodd_torch.so: tests/libtorch/odd_torch.c
	@mkdir -p $(@D)
	$(CC) -shared -fPIC -o $@ $<

$(BUILD)/tests/static_torch: tests/libtorch/static_torch.c
	@mkdir -p $(@D)
	$(CC) -s -o $@ $<

# The stand-ins for a GPU, compiled against the real headers.
CUDA_INCLUDE = $(abspath $(dir $(NVCC))../include)
DOUBLE = $(BUILD)/tests/double
DOUBLE_CC = $(CC) $(COMMON) -I. -isystem $(CUDA_INCLUDE) -shared -fPIC -pthread -Wl,-soname,$(@F) -o $@ $(filter %.c,$^)
GPU_TESTS = $(if $(NVCC),$(DOUBLE)/libcuda.so.1 $(DOUBLE)/libnccl.so.2 \
    $(if $(wildcard $(TOOLS)/torch21/bin/python),$(DOUBLE)/libtorch_double.so))
$(DOUBLE)/libcuda.so.1: $(addprefix tests/gpu/double/,memory.c streams.c kernels.c double.h) shim/kernel/pack.inc shim/kernel/pack.h
	@mkdir -p $(@D)
	$(DOUBLE_CC) -ffp-contract=off
$(DOUBLE)/libnccl.so.2: $(addprefix tests/gpu/double/,nccl.c collectives.c room.h) $(DOUBLE)/libcuda.so.1
	$(DOUBLE_CC) $(DOUBLE)/libcuda.so.1 -Wl,-rpath,'$$ORIGIN' -lm
$(DOUBLE)/libtorch_double.so: tests/gpu/double/torch.cpp $(DOUBLE)/libcuda.so.1
	scripts/libtorch-c++ $(TOOLS)/torch21/bin/python -Wall -Wextra $(WERROR) -O0 -isystem $(CUDA_INCLUDE) -shared -fPIC \
	    -o $@ $^ -Wl,-rpath,$(abspath $(DOUBLE))

# libFuzzer on the readers. Only clang has it, and these are few files, so each is built whole.
FUZZERS = $(addprefix $(BUILD)/fuzz/,ini hosts tf_config)
FUZZ_SECONDS ?= 600
$(BUILD)/fuzz/ini: $(CONFIG)
$(BUILD)/fuzz/hosts: launch/run/hosts.c launch/run/allocation.c config/text.c \
    $(patsubst %,shim/base/%.c,digest launcher process variable)
$(BUILD)/fuzz/tf_config: shim/lifecycle/tf_config.c $(patsubst %,shim/base/%.c,digest json log variable)
$(BUILD)/fuzz/%: tests/fuzz/%.c tests/fuzz/input.h
	@mkdir -p $@.corpus
	clang -std=c11 -D_GNU_SOURCE -I. $(WARNINGS) -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
	    -o $@ $(filter %.c,$^) $(INIH)

fuzz: $(FUZZERS:%=%.run)
$(BUILD)/fuzz/%.run: $(BUILD)/fuzz/%
	$< -max_total_time=$(FUZZ_SECONDS) -timeout=5 -verbosity=0 -print_funcs=0 -print_final_stats=1 -artifact_prefix=$<- \
	    $<.corpus tests/fuzz/$* $(if $(filter ini,$*),config/clusters)

.PHONY: fuzz test test-gpu lint test-tools test-programs plain-programs asan-programs tsan-programs arm64-programs
test-programs:
	@$(MAKE) WERROR=-Werror plain-programs
	@$(MAKE) WERROR=-Werror BUILD=$(BUILD)/asan NVCC= CFLAGS='-O1 -g' \
	    SANITIZE='-fsanitize=address,undefined -fno-sanitize-recover=all' asan-programs
	@$(MAKE) WERROR=-Werror BUILD=$(BUILD)/tsan SANITIZE=-fsanitize=thread tsan-programs
	@$(MAKE) WERROR=-Werror BUILD=$(BUILD)/arm64 NVCC= CC=aarch64-linux-gnu-gcc arm64-programs

plain-programs: $(VERIFY_TESTS)
plain-programs: $(LIBTORCH_TESTS) $(GPU_TESTS) $(BUILD)/tests/libodd_torch.so $(BUILD)/tests/static_torch \
    all $(UNIT) $(FUZZERS) $(BUILD)/bench/train $(BUILD)/bench/allreduce $(BUILD)/bench/steps $(BUILD)/bench/soak \
    $(BUILD)/tests/libuct_cuda.so $(BUILD)/tests/libwrong_clock.so \
    $(addprefix $(BUILD)/tests/openmpi4/,$(MPI_PROGRAMS) fortran) \
    $(addprefix $(BUILD)/tests/mpich/,$(MPI_PROGRAMS) fortran) \
    $(if $(wildcard $(MPI5)/bin/mpirun),$(addprefix $(BUILD)/tests/openmpi5/,$(MPI_PROGRAMS)) \
        $(BUILD)/bench/counts-openmpi5)
asan-programs: all $(UNIT) $(addprefix $(BUILD)/tests/openmpi4/,fuzz legal)
tsan-programs: $(BUILD)/tests/test_engine
arm64-programs: $(BUILD)/tests/kernel_main $(call objects,$(SHIM) $(INTERCEPT))

test-tools:
	@scripts/install-packages test
	@scripts/install-test-tools $(TOOLS)

test: test-tools
	@$(MAKE) --no-print-directory -s -j$$(nproc) test-programs
	HVD_TEST_BUILD=$(abspath $(BUILD)) $(TOOLS)/venv/bin/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-gpu: $(UNLESS_BUILT)
	PYTHONPATH=bench$${PYTHONPATH:+:$$PYTHONPATH} $(GPU_PYTHON) tests/gpu/run.py --build $(BUILD) $(ARGS)

lint: test-tools
	PATH="$(abspath $(TOOLS))/venv/bin:$$PATH" MPICC=$(MPICC) TOOLS=$(TOOLS) CUDA_INCLUDE=$(CUDA_INCLUDE) scripts/lint
