users: [{name: 2024, user: {token: [$]}}]
