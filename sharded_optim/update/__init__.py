"""From the trainer's gradients to new state: `gradients` checks them, `moments` applies them."""
