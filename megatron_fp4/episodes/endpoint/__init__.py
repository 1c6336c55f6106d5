"""An OpenAI-compatible endpoint, through which any agent can play an episode. It runs in a worker.

The `server` finds a call's episode by its key, and reads the call as a `request`. The episode's
`session` looks in its `history` for the turn that the call continues, and asks the trainer for the
next one, as `chat.reply` does. That turn goes back as a `completion`.
"""
