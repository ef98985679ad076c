"""What carries a simulation's messages: a loop in this process, or Flower's engine on Ray."""
