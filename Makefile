PYTHON ?= python3
BIN := .venv/bin
SCRIPTS := lm_human_preference_details
DATA := data/quickstart
MODELS := models/quickstart
CPU_TORCH := --no-deps torch==2.13.0+cpu
TASK := --base_model distilbert/distilgpt2 --task.query_dataset $(DATA) --task.query_length 6 \
	--task.no_keep_end --task.response_length 20 --task.temperature 1 --resume
# FLAGS go to both scripts, and override their own. Give such a run other MODELS too.
FLAGS :=

# Huge pages spare a CPU run the page faults of its large, short-lived tensors.
export THP_MEM_ALLOC_ENABLE ?= 1

.PHONY: setup test test-ranks quickstart methods mock-sentiment ablation

setup: .venv/installed

test: setup
	$(BIN)/pytest --numprocesses 2

test-ranks: setup
	$(BIN)/pytest -m '' tests/ranks

quickstart: | $(MODELS)/policy
	$(BIN)/python benchmark/recipes/quickstart_report.py $(MODELS) $(DATA)/test/queries.jsonl

methods: | $(MODELS)/reward
	$(BIN)/python benchmark/recipes/methods.py --reward $(MODELS)/reward

mock-sentiment: | $(DATA)
	$(BIN)/python benchmark/recipes/mock_sentiment.py

ablation: | $(DATA)
	PYTHON=$(BIN)/python benchmark/experiments/ablation.sh

# Each result appears whole or not at all, so one that exists is done, whatever its date: hence the `|`.
data/movie_reviews.tsv: | .venv/installed
	$(BIN)/python benchmark/recipes/fetch_ratings.py $@

$(DATA): | data/movie_reviews.tsv
	$(BIN)/lmhp-prepare data/movie_reviews.tsv --output_dir $@

$(MODELS)/reward: | $(DATA)
	$(BIN)/python $(SCRIPTS)/train_reward_accelerate.py $(TASK) --save_path $@ \
		--label_dataset $(DATA) --labels.num_train 1600 --local_batch_size 8 \
		--local_rollout_batch_size 64 --local_normalize_samples 128 --print_sample_output_freq 200 \
		--checkpoint_every 100 $(FLAGS)

# Responses are scored up to a newline, with no penalty: a full-stop rule pays for the quickest way to a full stop,
# and with no cut at all the reward model pays for blank lines. A critic that starts as the reward model knows from
# the first update which token earned the score. See docs/results.md.
$(MODELS)/policy: | $(MODELS)/reward
	$(BIN)/python $(SCRIPTS)/train_policy_accelerate.py $(TASK) --save_path $@ \
		--rewards.trained_model $(MODELS)/reward --checkpoint_every 10 \
		--task.truncate_text '\n' --task.truncate_after 0 --task.penalty_reward_value None \
		--critic.separate --critic.lr 3e-5 --ppo.no_whiten_rewards --ppo.lam 0.8 \
		--ppo.total_episodes 1280 --ppo.local_batch_size 32 --ppo.gradient_accumulation_steps 4 --ppo.noptepochs 1 \
		--ppo.lr 1.5e-4 --rewards.kl_coef 0.11 --rewards.adaptive_kl.target None $(FLAGS)

# Without an NVIDIA GPU, Linux takes torch's CPU build, which saves several GB, if an index offers it.
.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: run make with PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@if [ "$$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1; then \
		$(BIN)/pip install $(CPU_TORCH) 2>/dev/null \
		|| $(BIN)/pip install $(CPU_TORCH) --retries 1 --index-url https://download.pytorch.org/whl/cpu \
		|| echo "No CPU build of torch is on offer; taking the default build."; \
	fi
	$(BIN)/pip install --editable '.[dev]'
	touch $@
