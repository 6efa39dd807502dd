"""PyTorch training a network that is wide enough to keep a GPU busy."""

import torch

from gpu_check.apps.busy import Busy
from gpu_check.apps.serve import serve

WIDTH = 2048
STEPS = 4


def main() -> None:
    torch.manual_seed(0)
    layers = [each for _ in range(4) for each in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU())]
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    batch = torch.randn(WIDTH, WIDTH, device="cuda")

    def train() -> None:
        for _ in range(STEPS):
            optimizer.zero_grad(set_to_none=True)
            torch.nn.functional.mse_loss(model(batch), batch).backward()
            optimizer.step()
        torch.cuda.synchronize()

    serve(Busy(train))


if __name__ == "__main__":
    main()
