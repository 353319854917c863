"""What stands in for the user when a flow runs in the test's own process."""


class Unattended:
    def show(self, event):
        pass

    def choose_model(self, choices):
        return next(choice.model for choice in choices if choice.recommended)
