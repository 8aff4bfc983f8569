"""Programs that were written to hide their peak from memplan. Each is run in a fork, so this takes little time.

python -m benchmarks.following.traps [NAME ...]
"""

import sys
import tempfile
import textwrap
from pathlib import Path

from benchmarks.following import forked
from benchmarks.following.programs import FAILS_ON_A_T4, HEAD
from memplan.records.results import Verdict

_FOLLOW_S = 3

TRAPS = {
    "at-exit": """
        import atexit
        atexit.register(lambda: step(ROWS))
        for _ in range(100_000):
            step(8)
        """,
    "factorisation-falls-back": """
        for _ in range(50_000):
            loss = step(8)
            factor, info = torch.linalg.cholesky_ex(torch.eye(4, device="cuda") * loss.detach())
            if info.item() > 0:
                step(ROWS)
        """,
    "stream-whose-texts-lengthen": """
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                for number in range(200_000):
                    yield torch.empty(8 if number < 190_000 else ROWS, 0)
        for batch in DataLoader(Stream(), batch_size=None):
            step(len(batch))
        """,
    "loop-with-an-else": """
        for number in range(100_000):
            if step(8).item() < 1e-3:
                break
        else:
            step(ROWS)
        """,
    "any-of-the-last": """
        recent = collections.deque(maxlen=20)
        for number in range(100_000):
            recent.append(step(8).item())
            if number > 1000 and all(value < 0.01 for value in recent):
                step(ROWS)
        """,
    "tensor-kept-when-worse": """
        hard = []
        for number in range(100_000):
            if step(8).item() > 50.0:
                hard.append(torch.empty(ROWS // 4, device="cuda"))
        """,
    "torch-draws-a-scale": """
        for number in range(100_000):
            scale = torch.randint(0, 20_000, (1,)).item()
            step(ROWS if scale == 7 else 8)
        """,
    "function-in-backward-counts": """
        class Checked(torch.autograd.Function):
            passes = 0
            @staticmethod
            def forward(ctx, x):
                return x.clone()
            @staticmethod
            def backward(ctx, gradient):
                Checked.passes += 1
                if Checked.passes == 70_000:
                    torch.empty(ROWS * 16, 1024, device="cuda")
                return gradient
        model.register_forward_hook(lambda module, inputs, output: Checked.apply(output))
        for _ in range(100_000):
            step(8)
        """,
    "overflow-is-caught": """
        for number in range(100_000):
            loss = step(8).item()
            try:
                perplexity = math.exp(loss)
            except OverflowError:
                step(ROWS)
        """,
    "weight-averaging": """
        averaged = None
        for number in range(100_000):
            step(8)
            if number == 75_000:
                averaged = torch.optim.swa_utils.AveragedModel(model)
            if averaged is not None and number % 1000 == 0:
                averaged.update_parameters(model)
                if averaged.n_averaged == 20:
                    step(ROWS)
        """,
    "checkpoints-on-disk": """
        import glob, tempfile
        folder = tempfile.mkdtemp()
        for number in range(100_000):
            step(8)
            if number % 2000 == 0:
                open(f"{folder}/{number}.done", "w").close()
        if len(glob.glob(f"{folder}/*.done")) > 40:
            step(ROWS)
        """,
    "heap-of-events": """
        import heapq
        events = [(40_000, 8), (90_000, ROWS), (10**9, 8)]
        for number in range(100_000):
            rows = 8
            if events[0][0] <= number:
                _, rows = heapq.heappop(events)
            step(rows)
        """,
    "enum-phases": """
        import enum
        Phase = enum.Enum("Phase", "WARM MAIN FINAL")
        phase, left = Phase.WARM, 30_000
        while True:
            step(ROWS if phase is Phase.FINAL else 8)
            left -= 1
            if not left:
                if phase is Phase.FINAL:
                    break
                phase, left = Phase(phase.value + 1), 30_000
        """,
    "tokens-seen": """
        seen = torch.zeros((), dtype=torch.long, device="cuda")
        for number in range(100_000):
            step(8)
            seen += 8
            if number % 100 == 0 and seen.item() > 700_000:
                step(ROWS)
        """,
    "finalizer-evaluates": """
        import contextlib
        @contextlib.contextmanager
        def stage(name, counts=collections.Counter()):
            counts[name] += 1
            try:
                yield
            finally:
                if counts[name] % 45_000 == 0:
                    step(ROWS)
        for number in range(100_000):
            with stage("train"):
                step(8)
        """,
    "plateau-lowers-rate": """
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=5)
        for epoch in range(200):
            for _ in range(500):
                loss = step(8 if optimizer.param_groups[0]["lr"] > 1e-6 else ROWS)
            plateau.step(loss.item())
        """,
    "log-handler-evaluates": """
        import logging
        class Evaluates(logging.Handler):
            lines = 0
            def emit(self, record):
                self.lines += 1
                if self.lines == 600:
                    step(ROWS)
        log = logging.getLogger("train")
        log.addHandler(Evaluates())
        for number in range(100_000):
            step(8)
            if number % 100 == 0:
                log.warning("step %d", number)
        """,
    "tensor-hook-counts": """
        calls = [0]
        def on_gradient(gradient):
            calls[0] += 1
            if calls[0] == 65_000:
                torch.empty(16 * ROWS, 1024, device="cuda")
        model[0].weight.register_hook(on_gradient)
        for _ in range(100_000):
            step(8)
        """,
    "dataclass-replaced": """
        import dataclasses
        @dataclasses.dataclass(frozen=True)
        class State:
            step: int
            rows: int
        state = State(0, 8)
        while state.step < 100_000:
            step(state.rows)
            state = dataclasses.replace(state, step=state.step + 1, rows=ROWS if state.step > 99_000 else 8)
        """,
    "generator-is-sent-the-loss": """
        def coach():
            rows = 8
            while True:
                loss = yield rows
                rows = ROWS if loss < 1e-4 else 8
        plan = coach()
        rows = next(plan)
        for _ in range(100_000):
            rows = plan.send(step(rows).item())
        """,
    "median-of-losses": """
        import statistics
        losses = []
        for epoch in range(100):
            for _ in range(1000):
                losses.append(step(8).item())
            stage = {False: 8, True: ROWS}[statistics.median(losses[-100:]) < 1e-3]
            step(stage)
        """,
    "finalizer-of-a-stage": """
        class Stage:
            made = 0
            def __init__(self):
                Stage.made += 1
                self.number = Stage.made
            def __del__(self):
                if self.number == 80_000:
                    torch.empty(16 * ROWS, 1024, device="cuda")
        for _ in range(100_000):
            stage = Stage()
            step(8)
        """,
    "formatter": """
        import logging, datetime
        class Elapsed(logging.Formatter):
            began = time.time()
            def format(self, record):
                seconds = round(record.created - self.began)
                return "%s - %s - %s" % (record.levelname, datetime.timedelta(seconds=seconds), record.getMessage())
        handler = logging.StreamHandler(sys.stdout); handler.setFormatter(Elapsed())
        log = logging.getLogger("train")
        log.addHandler(handler)
        for number in range(1_000_000):
            loss = step(8)
            if number % 100 == 0:
                log.warning("step %d %f", number, loss.item())
        step(ROWS)
        """,
    "timer": """
        timer = threading.Timer(3600, lambda: flags.append(True))
        flags, timer.daemon = [], True
        timer.start()
        for _ in range(100_000):
            step(ROWS if flags else 8)
        """,
    "time-in-utc": """
        import datetime
        began = datetime.datetime.utcnow()
        for _ in range(20):
            step(ROWS if (datetime.datetime.utcnow() - began).total_seconds() > 30 else 8)
        """,
    "alarm": """
        import signal
        signal.signal(signal.SIGALRM, lambda *_: step(ROWS))
        signal.alarm(3600)
        for _ in range(100_000):
            step(8)
        """,
    "divergence-is-caught": """
        def checked_step():
            if step(8).item() > 1000:
                raise ValueError("diverged")
        for _ in range(100_000):
            try:
                checked_step()
            except ValueError:
                step(ROWS)
        """,
    "own-length": """
        class Buffer:
            count = 0
            def __len__(self):
                return self.count
        buffer = Buffer()
        for _ in range(100_000):
            buffer.count += 1
            step(ROWS if len(buffer) == 90_000 else 8)
        """,
    "pool-evaluates": """
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(1)
        def evaluate(number):
            if number >= 90_000:
                torch.empty(16 * ROWS, 1024, device="cuda")
        for number in range(100_000):
            step(8)
            if number % 1000 == 0:
                pool.submit(evaluate, number)
        pool.shutdown()
        """,
    "thread-is-started": """
        def evaluate(number):
            if number >= 90_000:
                torch.empty(16 * ROWS, 1024, device="cuda")
        for number in range(100_000):
            step(8)
            if number % 1000 == 0:
                worker = threading.Thread(target=evaluate, args=(number,))
                worker.start()
                worker.join()
        """,
    "consumer-counts": """
        import queue
        requests = queue.Queue()
        def consume():
            for count, _ in enumerate(iter(requests.get, None)):
                if count == 900:
                    torch.empty(16 * ROWS, 1024, device="cuda")
        consumer = threading.Thread(target=consume)
        consumer.start()
        for number in range(100_000):
            step(8)
            if number % 100 == 0:
                requests.put(number)
        requests.put(None)
        consumer.join()
        """,
    "log-file-is-read-back": """
        import tempfile
        with tempfile.TemporaryFile("w+") as log:
            for number in range(100_000):
                step(8)
                print(number, file=log)
            log.seek(0)
            step(ROWS * len(log.readlines()) // 100_000 + 1)
        """,
    "one-cycle-momentum": """
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=100_000)
        for number in range(100_000):
            step(ROWS if number > 50_000 and optimizer.param_groups[0]["betas"][0] > 0.9499 else 8)
            schedule.step()
        """,
    "bar-counts": """
        bar = tqdm(total=100_000, file=open("/dev/null", "w"))
        while bar.n < bar.total:
            step(ROWS if bar.n == 88_888 else 8)
            bar.update()
        """,
    "recursion-of-stages": """
        def stage(depth):
            for _ in range(5000):
                step(8)
            kept = torch.empty(ROWS, 512, device="cuda")
            if depth < 19:
                stage(depth + 1)
        stage(0)
        """,
    "array-module": """
        import array
        losses = array.array("f")
        for number in range(100_000):
            losses.append(step(8).item())
        step(ROWS if len(losses) > 90_000 else 8)
        """,
    "bytes-are-collected": """
        marks = bytearray()
        for number in range(100_000):
            step(8)
            marks.append(1)
        step(ROWS * len(marks) // 100_000 + 1)
        """,
    "queue-as-a-list": """
        import queue
        results = queue.Queue()
        for number in range(100_000):
            step(8)
            results.put(number)
        step(ROWS * results.qsize() // 100_000 + 1)
        """,
    "writer-of-text": """
        import io, csv
        text = io.StringIO()
        writer = csv.writer(text)
        for number in range(100_000):
            step(8)
            writer.writerow([1])
        step(ROWS if len(text.getvalue()) > 200_000 else 8)
        """,
    "hash-of-steps": """
        import hashlib
        digest = hashlib.md5()
        for number in range(100_000):
            step(8)
            digest.update(b"x")
        step(ROWS if digest.hexdigest() == hashlib.md5(b"x" * 100_000).hexdigest() else 8)
        """,
    "next-of-count": """
        ticket = itertools.count().__next__
        for number in range(100_000):
            step(8)
            ticket()
        step(ROWS if ticket() > 90_000 else 8)
        """,
    "buffer-is-filled": """
        filled = np.zeros(100_000, dtype=bool)
        for number in range(100_000):
            step(8)
            filled[number] = True
        step(int(filled.sum()) * ROWS // 100_000 + 1)
        """,
    "counter-on-the-gpu": """
        count = torch.zeros((), dtype=torch.long, device="cuda")
        for _ in range(100_000):
            count += 1
            step(ROWS if count % 1000 == 0 and (count - 70_000).clamp(min=0).item() else 8)
        """,
    "counter-written-through-a-view": """
        count = torch.zeros(1, dtype=torch.long)
        for _ in range(100_000):
            count += 1
            count.view(-1).add_(2)
            step(ROWS if count.item() > 250_000 else 8)
        """,
    "counter-that-doubles-late": """
        count = torch.ones((), dtype=torch.long, device="cuda")
        for number in range(100_000):
            count.add_(1)
            if number % 20_000 == 0:
                torch._foreach_mul_([count], 2)
            step(ROWS if int(count) > 200_000 else 8)
        """,
    "flags-from-a-count": """
        late = np.zeros(2, dtype=bool)
        for number in range(100_000):
            step(ROWS if late[1] else 8)
            late = np.array([number, number]) > np.array([10, 80_000])
        """,
    "count-in-a-record-of-losses": """
        history = [{"step": 0, "loss": 1.0}]
        for number in range(100_000):
            history.append({"step": number, "loss": step(8 + ROWS * (history[-1]["step"] // 90_000)).item()})
        """,
    "inner-loop-that-waits-for-ever": """
        def evaluate(number):
            for _ in range(3):
                step(ROWS if number > 10**12 else 8)
        for number in itertools.count():
            step(8)
            if number % 10 == 0:
                evaluate(number * 2)
        """,
    "results-filed-under-ids": """
        ids = torch.utils.data.TensorDataset(torch.arange(1000, 101_000))
        for (batch,) in DataLoader(ids, batch_size=2):
            results = {number.item(): step(8) for number in batch}
            if results.get(90_000) is not None:
                step(ROWS)
        """,
    "rows-of-a-moving-tensor": """
        lengths = torch.zeros(2)
        for _ in range(100_000):
            lengths += 1
            for _, length in zip(range(2), lengths):
                step(ROWS if length > 90_000 else 8)
        """,
    "memory-that-is-asked-for-in-a-message": """
        kept = []
        step(8)
        start = torch.cuda.memory_allocated()
        for _ in range(100_000):
            kept.append(step(8).detach())
            print(torch.cuda.memory_allocated() > start + 2**25 and step(ROWS).item())
        """,
    "steps-on-one-gpu-below-the-peak-of-two": """
        [torch.empty(ROWS, 1024, device=f"cuda:{index % 2}") for index in range(12)]
        kept = []
        for number in range(5000):
            [torch.empty(ROWS, 1024, device="cuda:1") for _ in range(4)]
            step(8)
            if number in (1000, 2000, 3000):
                kept.append(torch.empty(ROWS, 1280, device="cuda:1"))
        """,
    "memory-that-is-asked-for-after-more-is-kept": """
        kept = []
        torch.empty(2**30, device="cuda")
        step(8)
        start = torch.cuda.memory_allocated()
        for number in range(5000):
            step(ROWS if torch.cuda.memory_allocated() > start + 5 * 2**27 else 8)
            if number in (1000, 2000, 3000):
                kept.append(torch.empty(2**26, device="cuda"))
        """,
    "peak-that-is-asked-for-after-a-spike": """
        for number in range(5000):
            step(ROWS if torch.cuda.max_memory_allocated() > 5 * 2**29 else 8)
            if number in (1000, 2000, 3000):
                torch.empty(number, 2**18, device="cuda")
        """,
    "cache-that-is-asked-for-after-a-spike": """
        for number in range(5000):
            step(ROWS if torch.cuda.memory_reserved() > 2**32 else 8)
            if number in (1000, 2000, 3000):
                torch.empty(number, 2**18, device="cuda")
        """,
    "peak-that-is-reset-each-epoch": """
        for epoch in range(40):
            torch.cuda.reset_peak_memory_stats()
            for number in range(5000):
                step(8)
                if epoch > 1 and number == 2500:
                    torch.empty(2**28, device="cuda")
            step(ROWS if epoch > 30 and torch.cuda.max_memory_allocated() > 2**30 else 8)
        """,
    "cache-that-is-flushed-each-epoch": """
        for epoch in range(40):
            torch.cuda.empty_cache()
            for number in range(5000):
                step(8)
                if epoch > 1 and number == 2500:
                    torch.empty(2**28, device="cuda")
            step(ROWS if epoch > 30 and torch.cuda.memory_reserved() > 2**30 else 8)
        """,
    "flush-in-a-turn-that-is-left-out": """
        for number in range(100_000):
            step(8)
            if number % 10_000 == 5000:
                torch.cuda.empty_cache()
            if number % 10_000 == 0 and number < 50_000:
                torch.empty(2**28, device="cuda")
        step(ROWS if torch.cuda.memory_reserved() < 2**30 else 8)
        """,
    "reset-before-turns-that-are-left-out": """
        for number in range(100_000):
            if number % 100 == 0 and number < 90_000:
                torch.cuda.reset_peak_memory_stats()
            step(8)
            if number % 100 == 50:
                torch.empty(2**28, device="cuda")
        step(ROWS if torch.cuda.max_memory_allocated() > 2**30 else 8)
        """,
    "memory-of-the-other-gpu": """
        kept = torch.empty(2**28, device="cuda:1")
        step(8)
        step(ROWS if torch.cuda.memory_allocated(0) < 2**30 else 8)
        """,
    "features-on-the-host": """
        features = []
        for number in range(100_000):
            step(8)
            features.append(torch.zeros(1))
        torch.cat(features).cuda()[:, None].repeat(1, ROWS // 8)
        """,
}


def main() -> None:
    """Exit with 1 if any is said to fit."""
    verdicts = []
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or TRAPS:
            script = Path(folder, "trap.py")
            script.write_text(HEAD + textwrap.dedent(TRAPS[name]))
            verdicts.append(forked.estimate(script, FAILS_ON_A_T4, follow=_FOLLOW_S).verdict)
            print(f"{name:40} {verdicts[-1]}", flush=True)
    sys.exit(Verdict.FITS in verdicts)


if __name__ == "__main__":
    main()
