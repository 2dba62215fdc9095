"""What people fine-tune, in small: tied embeddings, adapters, and layers that split themselves."""

import copy

import lightning as L
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

WORDS, WIDTH = 300, 64


class Data(L.LightningDataModule):
    def __init__(self, batch_size=4):
        super().__init__()
        self.batch_size = batch_size
        self.tokens = list(torch.randint(WORDS, (26, 6), generator=torch.Generator().manual_seed(1)))

    def train_dataloader(self):
        return DataLoader(self.tokens[:21], self.batch_size)

    def val_dataloader(self):
        return DataLoader(self.tokens[21:], self.batch_size)

    test_dataloader = val_dataloader


class _Base(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.samples = SumMetric()

    def loss(self, tokens):
        return nn.functional.cross_entropy(self(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    def training_step(self, tokens):
        self.samples(len(tokens))
        self.log("samples", self.samples, on_step=False, on_epoch=True)
        return self.loss(tokens)

    def validation_step(self, tokens):
        self.log("val_loss", self.loss(tokens))

    def test_step(self, tokens):
        self.log("test_loss", self.loss(tokens))

    def configure_optimizers(self):
        return torch.optim.SGD([it for it in self.parameters() if it.requires_grad], 0.1, momentum=0.9)


class Adapter(nn.Module):
    def __init__(self, frozen):
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, 2, bias=False)
        self.up = nn.Linear(2, frozen.out_features, bias=False)

    def forward(self, inputs):
        return self.frozen(inputs) + self.up(self.down(inputs))


class LlamaWithAdapters(_Base):
    """Frozen weights, LoRA, tied embeddings and activation checkpointing."""

    def configure_model(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        if hasattr(self, "llama"):
            return
        torch.manual_seed(0)
        shape = {"hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": 2}
        config = LlamaConfig(vocab_size=WORDS, num_attention_heads=4, tie_word_embeddings=True, **shape)
        self.llama = LlamaForCausalLM(config).requires_grad_(False)
        self.llama.gradient_checkpointing_enable({"use_reentrant": False})
        for layer in self.llama.model.layers:
            layer.self_attn.v_proj = Adapter(layer.self_attn.v_proj)

    def forward(self, tokens):
        return self.llama(tokens, use_cache=False).logits


def feed_forward(width=WIDTH):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.Tanh(), nn.Linear(2 * width, width))


class TiedAcrossChildren(_Base):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.embedding.weight = self.head.weight
        self.positions = nn.Parameter(torch.randn(5, WIDTH))
        self.blocks = nn.ModuleList(feed_forward() for _ in range(2))

    def forward(self, tokens):
        hidden = self.embedding(tokens) + self.positions
        for block in self.blocks:
            hidden = hidden + checkpoint(block, hidden, use_reentrant=False)
        return self.head(hidden)

    def report(self, folder):
        (folder / "answer.txt").write_text(f"{self(torch.arange(5)[None]).sum():.2f}")


class TransposedBuffer(TiedAcrossChildren):
    def __init__(self):
        super().__init__()
        self.register_buffer("basis", torch.ones(3, 5).t())


class Paged(_Base):
    """100 MB, copied and then initialised a second time, as transformers does."""

    def configure_model(self):
        if hasattr(self, "net"):
            return
        torch.manual_seed(self.seed())
        layer = nn.Linear(1024, 1024)
        layers = [copy.deepcopy(layer) for _ in range(24)]
        self.net = nn.Sequential(nn.Embedding(WORDS, 1024), *layers, nn.Linear(1024, WORDS))
        self.net[1].register_buffer("table", torch.randn(200, 200))
        for layer in reversed(layers[1:]):
            layer.weight.data.normal_(0, 1 / 32)
        with torch._C.DisableTorchFunction():
            print(f"resident={sum(it.untyped_storage().nbytes() for it in self.parameters())}", flush=True)

    def seed(self):
        return 0

    def forward(self, tokens):
        return self.net(tokens)

    def pipeline_stages(self):
        return list(self.net)


class SeededByRank(Paged):
    def seed(self):
        return self.global_rank


class TensorParallel(_Base):
    def __init__(self, shards_replicas=False):
        super().__init__()
        self.shards_replicas, self.is_split = shards_replicas, False
        self.embedding, self.block = nn.Embedding(WORDS, WIDTH), feed_forward()
        self.head = nn.Linear(WIDTH, WORDS)

    def configure_model(self):
        if self.device_mesh is not None and not self.is_split:
            self.is_split = True
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(self.block, self.device_mesh["tensor_parallel"], plan)
            if self.shards_replicas:
                fully_shard(self.block, mesh=self.device_mesh["data_parallel"])

    def forward(self, tokens):
        return self.head(self.block(self.embedding(tokens)))


if __name__ == "__main__":
    L.seed_everything(0)
    strategy = L.pytorch.strategies.ModelParallelStrategy(tensor_parallel_size=2)
    trainer = L.Trainer(strategy=strategy, max_epochs=2, logger=False)
    trainer.fit(TensorParallel(), Data(8))
    trainer.test(datamodule=Data(8), ckpt_path="best")
