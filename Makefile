PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check --quiet
LOCK := constraints.txt
C_PROGRAM := src/onnxport/codegen/c/program
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
apt_install = { echo "Installing Debian packages: $(1)" && command -v apt-get > /dev/null && $(SUDO) apt-get update -qq && \
	$(SUDO) apt-get install -qq -y --no-install-recommends $(1) > /dev/null; } || \
	{ echo "The tests need these packages. Install them with your package manager: $(1)"; exit 1; }
# py-rattler is the conda project's own library, so conda-forge's packages need no conda on this machine.
CONDA_INSTALL := $(PIP) install py-rattler==0.28.0 && $(BIN)/python scripts/conda_install.py
ARM_TOOLS := qemu-user g++-aarch64-linux-gnu g++-arm-linux-gnueabihf
BOARD_TOOLS := openssh-client openssh-server busybox-static bubblewrap mksh musl
NCNN_SOURCE := ncnn-1.0.20261020.tar.gz
NCNN_SHA256 := ad8cdd63e9755cfa8e23b9b6d9ce46156077d80298a89e7c3ba325ffccfca200

.PHONY: demo setup test sweep fuzz bench lint format lock

demo: .venv/.base
	$(BIN)/python examples/draw_signs.py out/streets
	$(BIN)/onnxport export examples/signs.onnx --to onnx --task detection --precision int8 --samples out/streets/data.yaml -o out/signs
	@printf '\nOpen this report in a browser:\n%s\n' "$(CURDIR)/out/signs.private/report.html"

setup: .venv/.all

# Debian's packages come first, so that sudo asks for a password before the long installs.
test: chromium cmake board-tools setup rknn-toolkit ncnn onnxruntime-c bytecode
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile -m "not sweep"

# A few files hold most of the time here, so the workers share tests and not files.
sweep: cmake arm-tools board-tools setup rknn-toolkit ncnn onnxruntime-c ncnn-c old-systems pythons bytecode
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal -m sweep

fuzz: setup
	ONNXPORT_FUZZ=30 $(BIN)/python -m pytest -m fuzz --timeout 0

bench: setup rknn-toolkit .venv/peers .venv/onnx2tf/bin/onnx2tf .venv/ai-edge-quantizer/.ready bytecode
	$(BIN)/python -m benchmarks $(ONLY)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(CC) -std=c99 -O3 -Wall -Wextra -Wshadow -Werror -pedantic -shared -fPIC -o .venv/steps.so -I$(C_PROGRAM) \
		$(addprefix $(C_PROGRAM)/,steps/*.c tensor.c workspace.c files.c)

format: setup
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

# Records what .venv holds. Local labels such as +cpu are dropped, so that each machine takes its own build.
# The lines above the first empty one are written by hand, and stay.
lock:
	{ sed '/^$$/q' $(LOCK); $(PIP) freeze --exclude-editable | sed 's/+.*//'; } > $(LOCK).new
	mv $(LOCK).new $(LOCK)

.PHONY: rknn-toolkit ncnn chromium cmake onnxruntime-c ncnn-c arm-tools board-tools old-systems pythons bytecode
# Where PYTHONDONTWRITEBYTECODE is set, each process of a test or a benchmark would compile the package again.
bytecode: .venv/.pip
	$(BIN)/python -m compileall -q src

# onnxruntime's C library with its header, which the wheel lacks. ONNXRUNTIME names a copy that is there already.
onnxruntime-c: $(if $(ONNXRUNTIME),,.venv/onnxruntime-c/lib/libonnxruntime.so)

.venv/onnxruntime-c/lib/libonnxruntime.so: | .venv/.pip
	$(CONDA_INSTALL) .venv/onnxruntime-c 'onnxruntime-cpp ==1.24.2 *cpu'

chromium:
	@{ command -v chromium || command -v chromium-browser || command -v google-chrome; } > /dev/null || \
		$(call apt_install,chromium)

cmake:
	@{ command -v cmake && command -v c++; } > /dev/null || $(call apt_install,cmake g++)

arm-tools:
	@{ command -v qemu-aarch64 && command -v qemu-arm && command -v aarch64-linux-gnu-g++ && \
		command -v arm-linux-gnueabihf-g++; } > /dev/null || $(call apt_install,$(ARM_TOOLS))

# The tests start an sshd of their own on 127.0.0.1. BusyBox in bubblewrap is the board.
# The file in /etc/ssh keeps Debian from also starting a new sshd for the whole network.
board-tools:
	@test -x /usr/sbin/sshd || ! command -v apt-get > /dev/null || $(SUDO) install -D -m 644 /dev/null /etc/ssh/sshd_not_to_be_run || \
		{ echo "The tests need these packages. Install them with your package manager: $(BOARD_TOOLS)"; exit 1; }
	@{ command -v ssh && test -x /usr/sbin/sshd && command -v busybox && command -v bwrap && command -v mksh && \
		ls /lib/ld-musl-*; } > /dev/null 2>&1 || $(call apt_install,$(BOARD_TOOLS))

# The C libraries of boards that are older than the cross-compilers. OLD_SYSTEMS names a folder that has both.
# uClibc builds in about three minutes.
old-systems: $(if $(OLD_SYSTEMS),,.venv/old-systems/glibc .venv/old-systems/uclibc/lib/libc.so.0)

.venv/old-systems/glibc: | .venv/.pip
	$(CONDA_INSTALL) $@ 'sysroot_linux-aarch64 ==2.17'

.venv/old-systems/uclibc/lib/libc.so.0: | .venv/.pip arm-tools
	@ls /usr/src/uClibc-ng-*.tar.xz > /dev/null 2>&1 || $(call apt_install,uclibc-source xz-utils)
	mkdir -p .venv/old-systems/uclibc && cd .venv/old-systems/uclibc && \
		tar -xf /usr/src/uClibc-ng-*.tar.xz --strip-components 1 && \
		printf '%s\n' TARGET_arm=y CONFIG_ARM_EABI=y ARCH_WANTS_LITTLE_ENDIAN=y UCLIBC_HAS_FPU=y DO_C99_MATH=y \
			UCLIBC_HAS_THREADS_NATIVE=y 'KERNEL_HEADERS="/usr/arm-linux-gnueabihf/include"' > .config && \
		$(MAKE) -s CROSS_COMPILE=arm-linux-gnueabihf- olddefconfig > /dev/null && \
		$(MAKE) -s CROSS_COMPILE=arm-linux-gnueabihf- UCLIBC_EXTRA_CFLAGS="-w -marm -fno-stack-protector" \
			UCLIBC_EXTRA_LDFLAGS=-Wl,--hash-style=sysv libs

# ncnn's C library, which its wheel, Debian and conda-forge lack. NCNN names a shared build that is there already.
# Without AVX it builds in about three minutes. pip takes the source package only by its link, because its setup.py
# makes a version of the day's date.
ncnn-c: $(if $(NCNN),,.venv/ncnn-c/lib/libncnn.so)

.venv/ncnn-c/lib/libncnn.so: | .venv/.pip cmake
	rm -rf .venv/ncnn-source
	link=$$($(BIN)/python -m pip index versions ncnn -vv 2>&1 | grep -o 'http[^ ]*/$(NCNN_SOURCE)' | head -n 1) && \
		$(PIP) download --no-deps --dest .venv/ncnn-source "$$link#sha256=$(NCNN_SHA256)"
	tar -xf .venv/ncnn-source/*.tar.gz -C .venv/ncnn-source --strip-components 1
	cmake -S .venv/ncnn-source -B .venv/ncnn-source/build -DCMAKE_INSTALL_PREFIX="$(CURDIR)/.venv/ncnn-c" \
		-DCMAKE_INSTALL_LIBDIR=lib -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS_RELEASE=-O1 -DNCNN_SHARED_LIB=ON \
		-DNCNN_RUNTIME_CPU=OFF -DNCNN_AVX=OFF -DNCNN_BF16=OFF -DNCNN_BUILD_TOOLS=OFF -DNCNN_BUILD_EXAMPLES=OFF \
		-DNCNN_BUILD_BENCHMARK=OFF > /dev/null
	cmake --build .venv/ncnn-source/build --target install > /dev/null
	rm -rf .venv/ncnn-source

# The oldest and the newest Python in pyproject.toml, for the tests of a clean install.
pythons: .venv/pythons/3.11 .venv/pythons/3.13

.venv/pythons/%: | .venv/.pip
	$(CONDA_INSTALL) $@ 'python $*.*'

rknn-toolkit: .venv/.base
	@test -n "$$ONNXPORT_RKNN_PYTHON" || $(BIN)/onnxport setup rknn

ncnn: .venv/.base
	@test -n "$$ONNXPORT_NCNN_PYTHON" || $(BIN)/onnxport setup ncnn

.venv/.pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2> /dev/null || \
		{ echo "onnxport needs Python 3.11 or newer. Install it, or name yours: make $(MAKECMDGOALS) PYTHON=python3.12"; exit 1; }
	@$(PYTHON) -c 'import ensurepip, venv' 2> /dev/null || \
		{ echo "$(PYTHON) cannot make a virtual environment. On Debian and Ubuntu: sudo apt install python3-venv"; exit 1; }
	$(PYTHON) -m venv .venv
	$(PIP) install "pip>=25.1"
	touch $@

.venv/.base: .venv/.pip pyproject.toml $(LOCK)
	$(PIP) install --constraint $(LOCK) --editable .
	touch $@

# The exact torch version is what lets pip take a CPU build where its indexes offer one.
.venv/.all: .venv/.base
	$(PIP) install --constraint $(LOCK) --editable ".[torch,hub,mmseg,sherpa,nemo,litert,openvino,qnn,clouds,video]" --group dev
	touch $@

# The peers get an environment without torch: some import it when they find it, and would look slower than they are.
.venv/peers: .venv/.pip $(LOCK)
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet --constraint $(LOCK) onnxruntime onnxscript onnxslim \
		onnxsim==0.8.1 polygraphy==0.53.6 onnx-graphsurgeon==0.6.1
	touch $@

# Each of these two pins a LiteRT of its own, and onnx2tf needs Python 3.12.
.venv/onnx2tf/bin/onnx2tf: | .venv/.pip
	$(CONDA_INSTALL) .venv/onnx2tf 'python 3.12.*' pip
	.venv/onnx2tf/bin/python -m pip install --quiet onnx2tf==2.6.9

.venv/ai-edge-quantizer/.ready: | .venv/.pip
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet ai-edge-quantizer==0.10.0
	touch $@
