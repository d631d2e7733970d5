# Debian points plain `mpicc` at whichever MPI was chosen last.
MPICC ?= $(if $(shell command -v mpicc.openmpi),mpicc.openmpi,mpicc)

$(BUILD)/bench/%: bench/%.c
	@mkdir -p $(@D)
	$(MPICC) $(COMMON) -O3 -march=native -ffp-contract=fast -fopenmp-simd -o $@ $< -lz -lm

.PHONY: demo bench
demo:
	@scripts/install-packages demo
	@$(MAKE) --no-print-directory -s all $(BUILD)/bench/train
	@python3 bench/demo.py --build $(BUILD) $(if $(DATA),--data '$(DATA)')

bench:
	@scripts/install-packages bench
	@$(MAKE) --no-print-directory -s all $(BUILD)/bench/train $(BUILD)/bench/allreduce
	@python3 bench/suite.py --build $(BUILD) $(ARGS)
