"""Two models with an optimizer each, and a learned temperature that is in neither."""

import torch
from torch import nn

generator = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
critic = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
temperature = nn.Parameter(torch.ones(()))
for_generator = torch.optim.Adam(generator.parameters(), 1e-2)
for_critic = torch.optim.RMSprop([*critic.parameters(), temperature], 1e-2)
judge = nn.functional.binary_cross_entropy_with_logits
for real in torch.utils.data.DataLoader(torch.randn(32, 3), 8):
    fake = generator(torch.randn(8, 4))
    for_critic.zero_grad()
    judge(critic(real) * temperature, torch.ones(8, 1)).backward()
    judge(critic(fake.detach()), torch.zeros(8, 1)).backward()
    for_critic.step()
    for_generator.zero_grad()
    judge(critic(fake), torch.ones(8, 1)).backward()
    for_generator.step()
torch.save(generator.state_dict(), "generator.pt")
torch.save(critic, "critic.pt")
