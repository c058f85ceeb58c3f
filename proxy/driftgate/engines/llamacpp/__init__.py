"""llama.cpp. Start at `engine`. `slots` and `tokens` make up for the salts and token ids that it lacks."""
