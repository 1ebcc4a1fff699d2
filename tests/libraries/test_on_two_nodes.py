"""Each library's own way to launch on two nodes, under ``harness-sim --nodes 2``."""

import re

import pytest
from one_process import needs

REPORT = """
import os, socket, torch, torch.distributed as dist

def report():
    dist.all_reduce(x := torch.ones(1, device="cuda"))
    line = f"RANK {dist.get_rank()} {socket.gethostname()} {x.device} {x.item()}\\n"
    os.write(1, line.encode())
"""
TRAINER = """
import lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)

    def training_step(self, batch):
        report()
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

trainer = lightning.Trainer(num_nodes=2, strategy="ddp", max_steps=1, enable_progress_bar=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 2)))
"""
LAUNCHES = {
    "accelerate": (
        "import accelerate; accelerate.Accelerator(); report()",
        "accelerate launch --multi_gpu --num_machines 2 --num_processes 4 --machine_rank "
        "$NODE_RANK --main_process_ip $MASTER_ADDR --main_process_port $MASTER_PORT",
    ),
    "lightning-trainer": (TRAINER, "python"),
    "lightning-fabric": (
        "import lightning; lightning.Fabric(); report()",
        "fabric run --accelerator cuda --devices 2 --num-nodes 2 --node-rank $NODE_RANK "
        "--main-address sim-node0 --main-port $MASTER_PORT",
    ),
    "deepspeed": (
        "import deepspeed; deepspeed.init_distributed()\n"
        "torch.cuda.set_device(int(os.environ['LOCAL_RANK'])); report()",
        "deepspeed --hostfile hosts --no_ssh --node_rank $NODE_RANK --master_addr $MASTER_ADDR "
        "--master_port $MASTER_PORT",
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=needs(name.split("-")[0])) for name in LAUNCHES]
)
def test_two_nodes_of_two_gpus(simulate, tmp_path, name):
    source, launcher = LAUNCHES[name]
    (tmp_path / "train.py").write_text(REPORT + source)
    (tmp_path / "hosts").write_text("sim-node0 slots=2\nsim-node1 slots=2\n")
    output = simulate("--nodes", "2", "--gpus", "2", "sh", "-c", f"{launcher} train.py")
    expected = [f"RANK {rank} sim-node{rank // 2} cuda:{rank % 2} 4.0" for rank in range(4)]
    assert sorted(re.findall("RANK .*", output)) == expected
