"""Asynchronous GRPO (Shao et al., 2024), with a generator, a scorer and a trainer as processes.

    pip install transformers
    python examples/grpo.py

    generator -- "completions" --> scorer -- "scored" --> trainer
        ^------------------------ weights ------------------'

The model learns to answer a question with a number. A group of completions for one prompt is an
episode, so it crosses each queue whole. The trainer gets none over MAX_STALENESS versions old.
"""

import argparse
import multiprocessing
import os
import random
import re
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import headrace as hr

WORDS = ["apples", "rivers", "houses", "horses", "windows", "books", "cars", "players"]
PROMPT = "Q: How many {}? A:"
GROUP, GROUPS_A_STEP, NEW_TOKENS, MAX_STALENESS, CLIP = 8, 2, 4, 4, 0.2
RAGGED = ["tokens", "log_prob"]
WHOLE_GROUPS = {"sequence_length": GROUP, "boundary": "episode"}
LOADING = threading.Lock()  # With --inline: transformers can't load in two threads at once.


def load_model(args):
    torch.set_num_threads(1)
    with LOADING:
        return AutoModelForCausalLM.from_pretrained(args.model).eval()  # No dropout on either side.


def generate(args):
    model, tokenizer = load_model(args), AutoTokenizer.from_pretrained(args.model)
    words = random.Random(args.seed)
    torch.manual_seed(args.seed)
    with (
        hr.sync.connect(f"{args.name}-completions") as completions,
        hr.sync.connect(f"{args.name}-scored") as scored,
    ):
        try:
            for number in range(args.groups):
                version = scored.pull_policy(model)
                group = complete(model, tokenizer, words.choice(WORDS))
                group["policy_version"] = torch.full([GROUP], version)
                group["collector", "traj_ids"] = torch.full([GROUP], number)
                group["next", "done"] = torch.arange(GROUP)[:, None] == GROUP - 1
                completions.extend(group)
        finally:
            completions.finish()


@torch.no_grad()
def complete(model, tokenizer, word):
    """A group of completions. Each ends with its first end-of-text token, or at NEW_TOKENS."""
    prompt = tokenizer(PROMPT.format(word), return_tensors="pt")["input_ids"]
    sampled = model.generate(
        prompt.expand(GROUP, -1),
        attention_mask=torch.ones_like(prompt).expand(GROUP, -1),
        do_sample=True,
        top_k=0,
        max_new_tokens=NEW_TOKENS,
        pad_token_id=tokenizer.eos_token_id,
        output_logits=True,
        return_dict_in_generate=True,
    )
    start = prompt.shape[1]
    new = sampled.sequences[:, start:]
    log_probs = torch.stack(sampled.logits, 1).log_softmax(-1).gather(-1, new[..., None])[..., 0]
    lengths = (1 + (new != tokenizer.eos_token_id).cumprod(1).sum(1)).clamp(max=new.shape[1])
    return {
        "completion": tokenizer.batch_decode(new, skip_special_tokens=True),
        "tokens": [row[: start + n] for row, n in zip(sampled.sequences, lengths, strict=True)],
        "log_prob": [row[:n] for row, n in zip(log_probs, lengths, strict=True)],
    }


def reward_of(completion):
    """Half for a number in digits, and half for beginning with it."""
    return bool(re.search(r"\d", completion)) / 2 + bool(re.match(r"\s*\d", completion)) / 2


def score(args):
    with (
        hr.sync.connect(f"{args.name}-completions") as completions,
        hr.sync.connect(f"{args.name}-scored") as scored,
    ):
        try:
            for (group,) in completions.batches(1, **WHOLE_GROUPS):
                rows = group.select("policy_version", ("collector", "traj_ids"), "next").to_dict()
                rows["reward"] = list(map(reward_of, group["completion"]))
                for key in RAGGED:  # A batch is padded, so cut each row to its length again.
                    pairs = zip(group[key], group["length", key], strict=True)
                    rows[key] = [values[:length] for values, length in pairs]
                scored.extend(rows)
        finally:
            scored.finish()


def loss_of(model, batch):
    """PPO's clipped loss for each new token, with the advantage of its completion in its group."""
    reward = batch["reward"]
    advantage = (reward - reward.mean(1, keepdim=True)) / (reward.std(1, keepdim=True) + 1e-4)
    rows, advantage = batch.reshape(-1), advantage.reshape(-1, 1)
    tokens, new = rows["tokens"], rows["length", "log_prob"][:, None]
    steps = torch.arange(rows["log_prob"].shape[1])
    places = (rows["length", "tokens"][:, None] - new + steps).clamp(max=tokens.shape[1] - 1)
    logits = model(tokens).logits[torch.arange(len(rows))[:, None], places - 1]
    log_prob = logits.log_softmax(-1).gather(-1, tokens.gather(1, places)[..., None])[..., 0]
    real = steps < new
    ratio = (log_prob - rows["log_prob"]).where(real, 0).exp()
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    return -gain[real].mean()


def train(args, scored):
    model, rewards = load_model(args), []
    optimizer = torch.optim.Adam(model.parameters(), args.learning_rate, fused=True)
    scored.update_policy(model)
    for batch in scored.batches(GROUPS_A_STEP, **WHOLE_GROUPS):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        version = scored.update_policy(model)
        rewards.append(batch["reward"].mean().item())
        if version % 10 == 0:
            stale = scored.stats().stale // GROUP
            print(f"version {version}  reward {sum(rewards[-10:]) / 10:.2f}  stale groups {stale}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--groups", type=int, default=80, help="how many to generate")
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--name", default=f"grpo-{os.getpid()}", help="begins the queues' names")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inline", action="store_true", help="use threads of this process")
    args = parser.parse_args(argv)

    def queue(name, groups, **options):
        """A small queue keeps the generator close behind the trainer."""
        return hr.sync.ReplayBuffer(
            groups * GROUP,
            sampler=hr.Fifo(),
            ragged=RAGGED,
            name=f"{args.name}-{name}",
            runtime=hr.Inline() if args.inline else hr.Ray(),
            **options,
        )

    spawn = multiprocessing.get_context("spawn")
    with (
        ThreadPoolExecutor(2) if args.inline else ProcessPoolExecutor(2, spawn) as pool,
        queue("completions", 2),
        queue("scored", GROUPS_A_STEP + 1, max_staleness=MAX_STALENESS) as scored,
    ):
        generator, scorer = pool.submit(generate, args), pool.submit(score, args)
        train(args, scored)
        scorer.result()
        generator.result()


if __name__ == "__main__":
    main()
