// Arithmetic on the counts that the API returns.

/** Return `numerator / denominator`, or null if `denominator` is zero. */
export const computeRatio = (numerator, denominator) => (denominator ? numerator / denominator : null);

export const sumBy = (items, getValue) => items.reduce((total, item) => total + getValue(item), 0);

/** Return the index of the last required step before `stepIndex`, whose count is the denominator of its rate. */
export const findPreviousRequiredStep = (funnel, stepIndex) => funnel.optional.lastIndexOf(false, stepIndex - 1);
