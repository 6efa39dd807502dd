//! GPU time that an app has in hand or owes, in microseconds.

/// The most that an app can be behind with. An endless kernel must not ruin it for good.
const MAX_ARREARS: f64 = 10e6;

/// An app is held while its balance is too low, so a deep overdraft would freeze it for long.
/// What passes the floor becomes arrears instead, which it pays off by being charged double.
#[derive(Default)]
pub struct Account {
    pub balance: f64,
    arrears: f64,
}

impl Account {
    pub fn spend(&mut self, cost: f64, overdraft: f64) {
        let instalment = self.arrears.min(cost);
        let balance = self.balance - cost - instalment;
        self.balance = balance.max(-overdraft);
        self.arrears = (self.arrears - instalment + self.balance - balance).min(MAX_ARREARS);
    }

    /// Adds to the balance up to `most`, and pays off arrears with the rest.
    pub fn earn(&mut self, income: f64, most: f64) {
        let balance = self.balance + income;
        self.balance = balance.min(most);
        self.arrears = (self.arrears - (balance - self.balance)).max(0.0);
    }

    pub fn owes(&self) -> bool {
        self.balance < 0.0 || self.arrears > 0.0
    }
}
